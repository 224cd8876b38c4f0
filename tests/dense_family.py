"""The rest of the family in plain float64 NumPy, on the conventions of dense.py."""

import numpy as np
from dense import Regularized, Subject, polar, present
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import KernelCenterer


class Classical(Regularized):
    """No ridge, and the subject constraint, on each subject's top `rank` principal directions."""

    def __init__(self, n_components, *, rank):
        super().__init__(n_components, epsilon=0.0, constraint="subject")
        self.rank = rank

    def subject(self, x):
        one = Subject(x, self.rows, None, 0.0)
        one.z, one.s, one.v = one.z[:, : self.rank], one.s[: self.rank], one.v[:, : self.rank]
        return one


class KernelSubject:
    """One subject's centred kernel matrix, less its negative eigenvalues."""

    def __init__(self, x, rows, ridge, kernel, gamma, options):
        self.rows = rows & present(x)
        own = np.asarray(x, dtype=np.float64)[self.rows]
        self.mean = own.mean(axis=0)
        self.x = own - self.mean
        self.gamma = gamma or 0.1 / np.median(pdist(self.x, "sqeuclidean"))
        self.options = options | {"metric": kernel, "gamma": self.gamma, "filter_params": True}
        matrix = pairwise_kernels(self.x, **self.options)
        self.centre = KernelCenterer().fit(matrix)
        values, vectors = np.linalg.eigh(self.centre.transform(matrix))
        kept = values > 1e-10 * values[-1]
        self.values, self.u = values[kept], vectors[:, kept]
        self.eps = ridge * self.values.sum() / (min(own.shape) if kernel == "linear" else len(own))
        self.z = np.zeros((len(x), kept.sum()))
        self.z[self.rows] = self.u * np.sqrt(self.values / (self.values + self.eps))

    def against(self, x):
        """The centred kernel between new rows and the training rows."""
        matrix = np.full((len(x), len(self.x)), np.nan)
        new = x[present(x)] - self.mean
        matrix[present(x)] = self.centre.transform(pairwise_kernels(new, self.x, **self.options))
        return matrix


class Kernel(Regularized):
    """Without `gamma`, each subject takes 0.1 over its median squared distance."""

    def __init__(
        self, n_components, *, kernel="rbf", gamma=None, ridge=1.0, constraint="template", **options
    ):
        super().__init__(n_components, ridge=ridge, constraint=constraint)
        self.kernel, self.gamma, self.options = kernel, gamma, options

    def subject(self, x):
        return KernelSubject(x, self.rows, self.ridge, self.kernel, self.gamma, self.options)

    def map(self, one):
        if self.constraint == "template":
            return one.u / (one.values + one.eps) @ one.u.T @ self.template[one.rows]
        return one.u / np.sqrt(one.values * (one.values + one.eps)) @ polar(one.z.T @ self.template)

    def features(self, name, x):
        return self.subjects[name].against(x)


class Generalized(Regularized):
    """The regularized method on `function(rows)`, which must keep NaN rows NaN."""

    def __init__(self, function, n_components, **options):
        super().__init__(n_components, **options)
        self.function = function

    def subject(self, x):
        return super().subject(self.function(np.asarray(x, dtype=np.float64)))

    def features(self, name, x):
        return super().features(name, self.function(np.asarray(x, dtype=np.float64)))


class Orthogonal(Regularized):
    """Orthogonal maps by alternating least squares: in every dimension (Procrustes), or in `n_components`."""

    def __init__(self, n_components, *, n_iter, every_dimension=False):
        super().__init__(n_components)
        self.n_iter, self.every_dimension = n_iter, every_dimension

    def solve(self, subjects, n):
        ranks = [np.sum(one.s > 1e-6 * one.s[0]) for one in subjects]
        width = min(ranks) if self.every_dimension else self.k
        own = [one.rows[self.rows] for one in subjects]
        xs = [np.zeros((len(n), len(one.v))) for one in subjects]
        for x, has, one in zip(xs, own, subjects, strict=True):
            x[has] = one.x
        # At ridge 1, eps is the subject's mean eigenvalue.
        scaled = np.hstack([x / np.sqrt(one.eps * n) for x, one in zip(xs, subjects, strict=True)])
        g = self.iterate(xs, own, n, np.linalg.svd(scaled, full_matrices=False)[0][:, :width] / np.sqrt(n))
        g -= g.mean(axis=0)
        return g @ np.linalg.svd(g, full_matrices=False)[2].T

    def iterate(self, xs, own, n, g):
        for step in range(self.n_iter):
            g = rotated_mean(xs, own, n, g, first=step == 0)
        return g

    def map(self, one):
        return polar(one.x.T @ self.whole_template[one.rows])[:, : self.k]


def rotated_mean(xs, own, n, g, first):
    """The first template has no units, so it gives directions and no offsets."""
    pairs = zip(xs, own, strict=True)
    return (
        sum(x @ polar(x.T @ g) + np.outer(has, 0 if first else g[has].mean(axis=0)) for x, has in pairs) / n
    )


class Probabilistic(Orthogonal):
    """Expectation maximisation of x_it = W_i s_t + mu_i + noise of variance rho_i, with s_t from N(0, Sigma)."""

    def iterate(self, xs, own, n, g):
        g = rotated_mean(xs, own, n, g, first=True)
        covariances = np.zeros((len(g), self.k, self.k))
        for _ in range(self.n_iter):
            sigma, subjects = covariances.mean(axis=0) + g.T @ g / len(g), []
            for x, has in zip(xs, own, strict=True):
                w = polar(x.T @ g)
                mu = -w @ g[has].mean(axis=0)
                residual = np.sum((x[has] - mu - g[has] @ w.T) ** 2) + np.trace(covariances[has].sum(axis=0))
                subjects.append((x, has, w, mu, residual / x[has].size))
            for t in range(len(g)):
                here = [(x[t] - mu, w, rho) for x, has, w, mu, rho in subjects if has[t]]
                covariances[t] = np.linalg.inv(
                    np.linalg.inv(sigma) + sum(w.T @ w / rho for _, w, rho in here)
                )
                g[t] = covariances[t] @ sum(w.T @ row / rho for row, w, rho in here)
        return g


class Discriminant:
    """LDHA through explicit pairwise terms. Labels are a class per row, "" for none; or {subject: those}."""

    def __init__(self, n_components, *, ridge=1.0):
        self.k, self.ridge = n_components, ridge

    def subject(self, name, x, labels):
        labels = labels[name] if isinstance(labels, dict) else labels
        one = self.subjects[name] = Subject(x, np.ones(len(x), dtype=bool), self.ridge, None)
        y = (np.asarray(labels)[:, None] == self.classes) & one.rows[:, None]
        one.y, y = y[one.rows], y / y.sum(axis=0)
        one.h, one.class_means = y.T @ one.z, y[one.rows].T @ one.x + one.mean
        one.h -= one.h.mean(axis=0)
        return one.h

    def fit(self, data, labels):
        self.classes = np.array(
            sorted(set(next(iter(labels.values())) if isinstance(labels, dict) else labels) - {""})
        )
        c = 1 / len(self.classes)
        self.n = (1 + c) * np.eye(len(self.classes)) - c
        self.subjects, self.maps = {}, {}
        h = {name: self.subject(name, x, labels) for name, x in data.items()}
        p = {(i, j): h[i].T @ self.n @ h[j] for i in h for j in h}
        start = np.linalg.svd(np.hstack(list(h.values())))[0][:, : self.k]
        q = {i: polar(h[i].T @ start) for i in h}
        for _ in range(5000):
            before = dict(q)
            for i in sorted(h):
                q[i] = polar(sum(p[i, j] @ q[j] for j in h if j != i))
            if max(np.abs(q[i] - before[i]).max() for i in h) < 1e-10:
                break
        self.pair_scores = np.array([[np.trace(q[i].T @ p[i, j] @ q[j]) for j in h] for i in h])
        means = np.mean([h[i] @ q[i] for i in h], axis=0)
        self.pull, self.template = self.n @ means, means - means.mean(axis=0)
        for name in h:
            self.finish(name, q[name])
        return self

    def finish(self, name, q):
        one = self.subjects[name]
        self.maps[name] = one.v / np.sqrt(one.s**2 + one.eps) @ q

    def add_subjects(self, data, labels):
        for name, x in data.items():
            self.finish(name, polar(self.subject(name, x, labels).T @ self.pull))
        return self

    def transform(self, data):
        origins = {name: one.class_means.mean(axis=0) for name, one in self.subjects.items()}
        return np.stack([(x - origins[name]) @ self.maps[name] for name, x in data.items()])

    def inverse_transform(self, shared):
        """{subject: (time, voxel)}, by the least-squares regression of labelled rows on their class's template."""
        voxels = {}
        for name, values in shared.items():
            one = self.subjects[name]
            labelled = one.y.any(axis=1)
            target = one.y[labelled] @ self.template
            slopes = np.linalg.lstsq(target - target.mean(axis=0), one.x[labelled], rcond=None)[0]
            voxels[name] = (values - target.mean(axis=0)) @ slopes + one.mean
        return voxels
