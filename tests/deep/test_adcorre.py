import numpy as np
import pytest

import dhyper

torch = pytest.importorskip("torch")


def batch(n=12, m=3, n_classes=4, dtype=torch.float64, seed=0):
    random = torch.Generator().manual_seed(seed)
    embeddings = [torch.randn(n, 5, dtype=dtype, generator=random).requires_grad_() for _ in range(m)]
    return embeddings, torch.randn(n, n_classes, generator=random), torch.arange(n) % 3


def plain_loop(embeddings, labels, recall):
    """The feature discriminator, and the terms of the class means and of the embeddings."""
    e, labels = np.array([each.detach().numpy() for each in embeddings]), labels.numpy()
    (m, n, _), classes = e.shape, np.unique(labels)
    features = means = between = 0
    for own in e:
        for i, j in np.argwhere(1 - np.eye(n)):
            weight = 2 - recall[labels[i]] - recall[labels[j]] + 2e-7
            wanted = 1 if labels[i] == labels[j] else -1
            features += weight * abs(wanted - np.corrcoef(own[i], own[j])[0, 1]) / (m * n * n)
        for a, b in classes[np.argwhere(1 - np.eye(len(classes)))]:
            r = np.corrcoef(own[labels == a].mean(axis=0), own[labels == b].mean(axis=0))[0, 1]
            means += (1 + r) / (m * len(classes) ** 2)
    for i in range(n):
        for a, b in np.argwhere(1 - np.eye(m)):
            between += (1 + np.corrcoef(e[a, i], e[b, i])[0, 1]) / (n * m * m)
    return features, means, between


def test_the_worked_value():
    loss = dhyper.AdCorreLoss(2)
    loss.confusion.copy_(torch.tensor([[0.8, 0.2], [0.5, 0.5]]))
    rows = torch.tensor([[1.0, 2, 3], [1, 3, 2], [3, 2, 1]])
    assert loss.discriminator(rows, torch.tensor([0, 0, 1])).item() == pytest.approx(1.1 / 9, abs=1e-6)


@pytest.mark.parametrize("m", [1, 3])
def test_equals_a_plain_loop(m):
    embeddings, logits, labels = batch(m=m)
    recall = [(logits.argmax(dim=1)[labels == c] == c).double().mean().item() for c in range(3)]
    terms, loss = plain_loop(embeddings, labels, recall), dhyper.AdCorreLoss(4)
    given = embeddings if m > 1 else embeddings[0]
    assert loss(given, logits, labels).item() == pytest.approx(sum(terms), rel=1e-6)
    assert loss.discriminator(given, labels).item() == pytest.approx(terms[0], rel=1e-6)


def test_gradcheck():
    embeddings, logits, labels = batch(n=6, m=2)
    loss = dhyper.AdCorreLoss(4)
    loss(embeddings, logits, labels)
    assert torch.autograd.gradcheck(lambda *parts: loss.eval()(parts, logits, labels), embeddings)


def test_confusion_counts_the_latest_predictions():
    loss = dhyper.AdCorreLoss(3, window=4)

    def see(labels, predicted):
        loss(torch.ones(len(labels), 2), torch.eye(3)[predicted], torch.tensor(labels))
        return loss.confusion.tolist()

    assert see([0, 0, 1], [0, 1, 1]) == [[0.5, 0.5, 0], [0, 1, 0], [0, 0, 0]]
    assert see([1, 2], [0, 2]) == [[0, 1, 0], [0.5, 0.5, 0], [0, 0, 1]]
    assert see([0] + [2] * 4, [0, 0, 0, 0, 2]) == [[0, 0, 0], [0, 0, 0], [0.75, 0, 0.25]]


def test_the_discriminator_counts_predictions_only_when_given_them():
    embeddings, logits, labels = batch()
    loss, whole = dhyper.AdCorreLoss(4), dhyper.AdCorreLoss(4)
    whole(embeddings, logits, labels)
    loss.discriminator(embeddings, labels)
    loss.eval().discriminator(embeddings, labels, logits=logits)
    assert not loss.confusion.any()
    value = loss.train().discriminator(embeddings, labels.tolist(), logits=logits)
    assert value == whole.discriminator(embeddings, labels)


def test_state_is_kept_in_eval_and_restored_from_state_dict():
    loss, twin = dhyper.AdCorreLoss(4), dhyper.AdCorreLoss(4)
    loss(*batch())
    twin.load_state_dict(loss.state_dict())
    loss.eval()(*batch(seed=1))
    torch.testing.assert_close(loss.state_dict(), twin.state_dict())
    assert loss.train()(*batch(seed=2)) == twin(*batch(seed=2)) != dhyper.AdCorreLoss(4)(*batch(seed=2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([[0.0] * 7] * 3, [0, 1, 1]),
        ([[0.1] * 7, [333.3] * 7, [-7.7] * 7], [0, 1, 1]),
        ([[1.0, 2, 4]], [1]),
        ([[1.0, 2, 4], [3, 1, 2]], [1, 1]),
    ],
    ids=["zero", "constant", "one sample", "one class"],
)
def test_degenerate_batches_are_finite(rows, labels, dtype):
    rows = torch.tensor(rows, dtype=dtype, requires_grad=True)
    value = dhyper.AdCorreLoss(2)([rows, rows], torch.zeros(len(rows), 2), torch.tensor(labels))
    value.backward()
    assert value.isfinite()
    assert rows.grad.abs().max() < 10


def test_autocast_costs_no_precision():
    embeddings, logits, labels = batch(dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        value = dhyper.AdCorreLoss(4)(embeddings, logits, labels)
    expected = dhyper.AdCorreLoss(4)([each.double() for each in embeddings], logits, labels)
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.full((12,), -1)}, "from 0 to 3"),
        ({"labels": torch.zeros(12)}, "whole class numbers"),
        ({"logits": torch.zeros(12, 3)}, "logits have shape"),
        ({"embeddings": [torch.zeros(12, 3), torch.zeros(12, 4)]}, "one shape"),
        ({"embeddings": np.zeros((12, 3))}, "must be a tensor"),
    ],
)
def test_bad_input(change, message):
    given = dict(zip(("embeddings", "logits", "labels"), batch(), strict=True))
    with pytest.raises(dhyper.InputError, match=message):
        dhyper.AdCorreLoss(4)(**given | change)
