"""The aligners beside the regularized one: accuracy on a film and on planted classes, speed, and many subjects."""

import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from harness import (
    Contender,
    Job,
    local_workers,
    megabytes,
    parser,
    peak_memory,
    print_hardware,
    print_table,
    race,
    scratch,
)
from standard import brainiak, write_data

CLASSES, COMPONENTS = 8, 50


def shared_response(store: str, **parameters: Any) -> Job:
    from dhyper import SharedResponseModel, open_study

    def job() -> None:
        SharedResponseModel(n_iter=10, **parameters).fit(open_study(store)).maps_.load()

    return job


def discriminant(shape: list[int], folder: str, memory_limit: str) -> Job:
    """Fit with defaults on planted classes, in an order of each subject's own, and decode as many trials again."""
    from distributed import get_task_stream

    from dhyper import LocalDiscriminantHyperalignment, from_arrays

    n_subjects, n_trials, n_voxels = shape
    random, run = np.random.default_rng(0), np.repeat([1, 2], n_trials)
    data, labels = {}, {}
    for subject in map(str, range(n_subjects)):
        labels[subject] = np.concatenate([random.permutation(n_trials) % CLASSES for _ in range(2)])
        patterns = random.standard_normal((CLASSES, n_voxels), np.float32)
        data[subject] = patterns[labels[subject]] + 8 * random.standard_normal(
            (run.size, n_voxels), np.float32
        )
    study = from_arrays(data, Path(folder, "trials.zarr"), run=run, label=labels)

    def job() -> dict[str, Any]:
        with local_workers(folder, memory_limit) as client:
            started, start = set(client.nthreads()), time.perf_counter()
            with get_task_stream(client) as stream:
                model = LocalDiscriminantHyperalignment().fit(study.isel(time=run == 1))
            seconds = time.perf_counter() - start
            shared = model.transform(study.isel(time=run == 2)).values
            found = {
                "Seconds to fit": f"{seconds:.1f}",
                "Tasks in the fit": len(stream.data),
                "Workers restarted": len(started - set(client.nthreads())),
                "Worker peak MB": megabytes(max(client.run(peak_memory).values())),
            }
        nearest = (shared @ model.template_.values.T).argmax(axis=-1)
        hits = nearest == np.array(list(labels.values()))[:, run == 2]
        return {"table": found | {"Held-out trials nearest their class": f"{hits.mean():.1%}"}}

    return job


def film(args: Namespace) -> None:
    """Segment matching on Sherlock, as in sherlock.py."""
    import sherlock

    import dhyper

    ours = {
        "Regularized, k = 20": dhyper.RegularizedHyperalignment(n_components=20),
        "Kernel, linear, k = 20": dhyper.KernelHyperalignment(kernel="linear", n_components=20),
        "Generalized, identity, k = 20": dhyper.GeneralizedHyperalignment(n_components=20),
        "Kernel, RBF, k = 20": dhyper.KernelHyperalignment(n_components=20),
        "Classical, k = 20": dhyper.ClassicalHyperalignment(n_components=20),
        "SRM, probabilistic, k = 20": dhyper.SharedResponseModel(n_components=20),
        "SRM, deterministic, k = 20": dhyper.SharedResponseModel(n_components=20, probabilistic=False),
        "Procrustes": dhyper.ProcrustesHyperalignment(),
    }
    theirs = ("BrainIAK SRM, k = 20", "BrainIAK DetSRM, k = 20", "fmralign Procrustes")
    files = sherlock.find_files(args.data)
    with scratch(args.scratch, 2e8) as folder:
        train, test = sherlock.ingest(files, folder)
        mapped = {name: model.fit(train).transform(test).compute() for name, model in ours.items()}
        if args.peers:
            chosen = {name: sherlock.peers()[name] for name in theirs}
            mapped |= sherlock.run_peers(chosen, train, test, folder, args.peers)
    rows = [
        [name, *sherlock.scores(each), sherlock.scores(_turned(each))[1]] for name, each in mapped.items()
    ]
    print_table(["Method", "As returned", "Z-scored", "Turned, then z-scored"], rows)
    plain = mapped["Regularized, k = 20"]
    for name in ("Kernel, linear, k = 20", "Generalized, identity, k = 20"):
        gap = float(abs(mapped[name] - plain).max() / abs(plain).max())
        print(f"{name} differs from the regularized method by {gap:.0e} of its largest value.")


def _turned(shared: Any) -> list[np.ndarray]:
    """On the principal axes of the covariance within subjects, which knows nothing of their agreement."""
    subjects = np.asarray(shared, float)
    return list(subjects @ np.linalg.eigh(sum(np.cov(each.T) for each in subjects))[1])


def planted_classes(args: Namespace) -> None:
    """Classes under stronger time courses that all share, and that are unrelated to them. Equal k for all."""
    import dhyper

    n_subjects, n_trials, n_voxels = args.shape or [10, 160, 500]
    k, seeds = CLASSES - 1, range(5)
    models = {
        "LDHA": dhyper.LocalDiscriminantHyperalignment(),
        "Regularized": dhyper.RegularizedHyperalignment(n_components=k),
        "SRM": dhyper.SharedResponseModel(n_components=k),
    }

    def accuracies(strength: float, seed: int) -> list[float]:
        random = np.random.default_rng(seed)
        labels = np.concatenate([random.permutation(n_trials) % CLASSES for _ in range(2)])
        signal = np.hstack([np.eye(CLASSES)[labels], random.normal(0, strength, (labels.size, 10))])
        data = [
            signal @ random.standard_normal((signal.shape[1], n_voxels))
            + random.normal(0, 5, (labels.size, n_voxels))
            for _ in range(n_subjects)
        ]
        train, test = [x[:n_trials] for x in data], [x[n_trials:] for x in data]
        shared = [model.fit(train, labels[:n_trials]).transform(test) for model in models.values()]
        return [
            float(dhyper.metrics.decode_between_subjects(each, labels[n_trials:]).mean()) for each in shared
        ]

    rows = []
    for strength in (0, 1, 2):
        found = np.array([accuracies(strength, seed) for seed in seeds]).T
        rows.append([strength, *(f"{a.mean():.1%} ({a.min():.0%} to {a.max():.0%})" for a in found)])
    print_table(["Unrelated signal", *models], rows)


def speed(args: Namespace) -> None:
    """The shared response model on the standard workload."""
    shape = args.shape or [8, 1000, 40000]
    with scratch(args.scratch, 9 * np.prod(shape)) as folder:
        store, files = write_data(folder, shape, COMPONENTS)
        ours = {"store": store, "n_components": COMPONENTS}
        contenders = {
            "dhyper, probabilistic": Contender(shared_response, ours),
            "dhyper, deterministic": Contender(shared_response, ours | {"probabilistic": False}),
        }
        for name in ("SRM", "DetSRM") if args.peers else ():
            theirs = {"files": files, "k": COMPONENTS, "name": name}
            contenders[f"BrainIAK {name}"] = Contender(brainiak, theirs, args.peers)
        results = race(contenders, 1)
    first = next(iter(results.values()))["seconds"]
    rows = [
        [name, f"{each['seconds']:.2f}", f"{each['seconds'] / first:.2f}", megabytes(each["peak"])]
        for name, each in results.items()
    ]
    print_table(["Method", "Seconds", "Times the first", "Peak MB"], rows)


def many_subjects(args: Namespace) -> None:
    """LDHA on two small workers."""
    shape = args.shape or [200, 96, 2000]
    with scratch(args.scratch, 9 * np.prod(shape)) as folder:
        result = Contender(discriminant, {"shape": shape, "folder": folder, "memory_limit": "750MB"}).run()
    print_table(["", " x ".join(f"{n:,}" for n in shape)], list(result["table"].items()))


CASES = {"film": film, "planted-classes": planted_classes, "speed": speed, "many-subjects": many_subjects}


def main() -> None:
    options = parser(__doc__, peers=True)
    options.add_argument("case", choices=CASES)
    options.add_argument("--shape", nargs=3, type=int, metavar=("S", "T", "V"), help="of simulated data")
    options.add_argument("--data", default=os.environ.get("DHYPER_TEST_DATA"), help="holds sherlock/*.mat")
    args = options.parse_args()
    print_hardware()
    CASES[args.case](args)


if __name__ == "__main__":
    main()
