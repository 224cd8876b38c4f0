"""The standard workload, from files on disk to fitted maps, beside the Gram floor and the peers."""

from pathlib import Path
from typing import Any

import numpy as np
from harness import Contender, Job, megabytes, parser, print_hardware, print_table, race, scratch

FLOOR = "Gram floor"


def gram_floor(files: list[str]) -> Job:
    """X X' of every subject, already in memory, on all cores: the least that an exact method computes."""
    subjects = [np.ascontiguousarray(np.load(file).T) for file in files]
    subjects[0] @ subjects[0].T  # starts the BLAS threads

    def job() -> None:
        for x in subjects:
            x @ x.T

    return job


def regularized(store: str, **parameters: Any) -> Job:
    from dhyper import RegularizedHyperalignment, open_study

    def job() -> None:
        RegularizedHyperalignment(**parameters).fit(open_study(store)).maps_.load()

    return job


def fastsrm(files: list[str], k: int) -> Job:
    from fastsrm.identifiable_srm import IdentifiableFastSRM

    def job() -> None:
        model = IdentifiableFastSRM(method="det", n_components=k, n_iter=10, verbose=False)
        model.fit(np.array(files)[:, None])

    return job


def brainiak(files: list[str], k: int, name: str) -> Job:
    from brainiak.funcalign import srm

    def job() -> None:
        getattr(srm, name)(n_iter=10, features=k).fit([np.load(file) for file in files])

    return job


def simulated(store: str | Path, shape: list[int], k: int) -> Job:
    """Each version of dhyper writes its own study."""
    from dhyper import simulate

    simulate(store, n_subjects=shape[0], n_times=shape[1], n_voxels=shape[2], n_components=k, n_runs=1)
    return lambda: None


def write_data(folder: Path, shape: list[int], k: int) -> tuple[Path, list[Path]]:
    """One planted study, as a store and as the (voxel, time) .npy files that the peers read."""
    from dhyper import open_study

    store = folder / "study.zarr"
    simulated(store, shape, k)
    files = [folder / f"{index}.npy" for index in range(shape[0])]
    for file, bold in zip(files, open_study(store)["bold"], strict=True):
        np.save(file, np.ascontiguousarray(bold.values.T))
    return store, files


def main() -> None:
    options = parser(__doc__, peers=True, release=True)
    options.add_argument("--shape", nargs=3, type=int, default=[8, 1000, 40000], metavar=("S", "T", "V"))
    options.add_argument("--components", type=int, default=50)
    options.add_argument("--repeats", type=int, default=3)
    options.add_argument("--brainiak", action="store_true", help="also run BrainIAK, which is slow")
    args = options.parse_args()
    if args.brainiak and not args.peers:
        options.error("--brainiak needs --peers")
    k = args.components
    print_hardware()
    with scratch(args.scratch, 13 * np.prod(args.shape)) as folder:
        store, files = write_data(folder, args.shape, k)
        contenders = {
            FLOOR: Contender(gram_floor, {"files": files}),
            "dhyper, ridge given": Contender(regularized, {"store": store, "n_components": k, "ridge": 1.0}),
            "dhyper, ridge chosen": Contender(regularized, {"store": store, "n_components": k}),
        }
        if args.release:
            old = folder / "release.zarr"
            Contender(simulated, {"store": old, "shape": args.shape, "k": k}, args.release).run()
            for name, given in (("given", {"ridge": 1.0}), ("chosen", {})):
                arguments = {"store": old, "n_components": k} | given
                contenders[f"0.1.0, ridge {name}"] = Contender(regularized, arguments, args.release)
        if args.peers:
            contenders["fastsrm det"] = Contender(fastsrm, {"files": files, "k": k}, args.peers)
        for name in ("DetSRM", "SRM") if args.brainiak else ():
            contenders[f"BrainIAK {name}"] = Contender(
                brainiak, {"files": files, "k": k, "name": name}, args.peers
            )
        results = race(contenders, args.repeats)
    rows = [
        [
            name,
            f"{result['seconds']:.2f}",
            "{:.2f} to {:.2f}".format(*result["range"]),
            f"{result['seconds'] / results[FLOOR]['seconds']:.2f}",
            "" if name == FLOOR else megabytes(result["peak"]),
        ]
        for name, result in results.items()
    ]
    print_table(["Method", "Seconds", "Range", "Times the floor", "Peak MB"], rows)


if __name__ == "__main__":
    main()
