"""The counts of the data against the true ones, and the findings that come from them."""

import itertools
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, dataloader

import trackdiag
from tests.checks.programs import Net, examples, findings_of, fit, line_of, mlp, text, train
from trackdiag.cli import main
from trackdiag.core.observations import BASELINE, data_counts
from trackdiag.store.history import observations_of


class Counted(Dataset):
    def __init__(self, size):
        self.data, self.calls = TensorDataset(*examples(size)), 0

    def __len__(self):
        self.calls += 1
        return len(self.data)

    def __getitem__(self, index):
        self.calls += 1
        return self.data[index]


def epochs(model, train, *scored, count=2, key="val_loss", steps=True):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def loop(monitor):
        for _ in range(count):
            model.train()
            for x, y in train:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                if steps:
                    optimizer.step()
            model.eval()
            with torch.no_grad():
                losses = [F.cross_entropy(model(x), y) for batches in scored for x, y in batches]
            if losses and monitor:
                monitor.log({key: losses[-1]})

    return loop


def counts_of(model, loop):
    with warnings.catch_warnings(action="ignore"), trackdiag.watch(model, dir="run", strict=True) as monitor:
        loop(monitor)
    return {seen.where: seen for seen in data_counts(observations_of(trackdiag.load("run")))}


def ids(findings):
    return [finding.mistake or finding.rule for finding in findings]


@pytest.mark.parametrize(
    ("options", "true"),
    [
        ({}, (100, 4)),
        ({"drop_last": True}, (96, 3)),
        pytest.param({"num_workers": 1, "persistent_workers": True}, (100, 4), marks=pytest.mark.slow),
    ],
)
def test_a_loader_of_the_users_class_is_counted(options, true):
    model = mlp()
    counts = counts_of(model, epochs(model, DataLoader(Counted(100), 32, True, **options), DataLoader(Counted(45), 20)))
    found = {name: (seen.evidence["examples"], seen.evidence["batches"]) for name, seen in counts.items()}
    assert found == {"training": true, "validation": (45, 3)}


def test_the_data_set_is_called_no_more_than_unwatched_and_torch_is_left_as_it_was():
    before = dataloader._BaseDataLoaderIter.__next__, nn.Module.eval
    model, watched, plain = mlp(), Counted(64), Counted(64)
    counts_of(model, epochs(model, DataLoader(watched, 32, True)))
    epochs(model, DataLoader(plain, 32, True))(None)
    assert watched.calls == plain.calls
    assert (dataloader._BaseDataLoaderIter.__next__, nn.Module.eval) == before


def test_labels_are_counted_with_no_loader_and_no_step():
    model, (x, _), y = mlp(), examples(40), torch.tensor([0] * 20 + [2] * 10 + [-100] * 10)
    seen = counts_of(model, epochs(model, [(x, y)] * 3, [examples()], count=1, steps=False))["training"]
    true = {"batches read": 3, "labels read": 120, "distinct labels": 2, "ignored": 0.25, "commonest label": 2 / 3}
    assert seen.evidence == pytest.approx(true)
    assert seen.message.startswith("A sample of 3 batches of shape (40, 12) has 2 of 4 classes in 120 labels")


def test_a_pass_that_began_before_the_watch_is_counted_whole():
    model, batches = mlp(), iter(DataLoader(Counted(100), 16))
    next(batches)
    assert counts_of(model, epochs(model, batches, count=1))["training"].evidence["examples"] == 100


@pytest.mark.slow
def test_time_major_batches_are_not_taken_for_examples():
    model = Net(lambda m, x: m.head(x.mean(0)), head=nn.Linear(12, 4))

    def collate(rows):
        return torch.stack([x for x, _ in rows]).expand(5, -1, -1), torch.stack([y for _, y in rows])

    seen = counts_of(model, epochs(model, DataLoader(Counted(70), 16, collate_fn=collate)))["training"]
    assert seen.evidence.get("examples") in (None, 70)
    assert seen.evidence["batches"] == 5


def test_check_prints_the_counts(capsys):
    model = mlp()
    counts_of(model, epochs(model, DataLoader(Counted(100), 32, True)))
    main(["check", "run"])
    assert "A pass has 100 examples in 4 batches of up to 32;" in capsys.readouterr().out


@pytest.mark.parametrize("dataset", [Counted, lambda size: TensorDataset(*examples(size))])
def test_drop_last_drops_everything(dataset):
    model = mlp()
    loop = epochs(model, DataLoader(dataset(100), 1024, True, drop_last=True), DataLoader(Counted(40), 20))
    (finding,) = findings_of(model, loop)
    assert finding.mistake == "loader_without_batches"
    assert "for x, y in train" in line_of(finding)


@pytest.mark.slow
def test_a_stream_that_can_be_read_once():
    class Stream(IterableDataset):
        rows = zip(*examples(128), strict=True)

        def __iter__(self):
            return self.rows

    model = mlp()
    assert ids(findings_of(model, epochs(model, DataLoader(Stream(), 32), count=3))) == ["loader_without_batches"]


@pytest.mark.slow
def test_an_empty_validation_set_may_be_meant():
    model = mlp()
    assert findings_of(model, epochs(model, DataLoader(Counted(64), 32), DataLoader([], 32))) == []


def instructions(limit, pad_to=10):
    """A model, and its loss on 20 texts that have a prompt of 6 tokens, then token 20, then an answer of 1 or 3."""
    model = Net(lambda m, x, attention_mask: m.head(m.embed(x)), embed=nn.Embedding(22, 8), head=nn.Linear(8, 22))

    def loss_of(model):
        mask = torch.arange(pad_to) < torch.tensor([8] * 15 + [10] * 5)[:, None]
        tokens = text(20, pad_to).index_fill(1, torch.tensor(6), 20).masked_fill(~mask, 21)
        labels = tokens.masked_fill(~mask | (torch.arange(pad_to) < 7), -100)[:, :limit]
        logits = model(tokens[:, :limit], attention_mask=mask[:, :limit])
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    return model, loss_of


@pytest.mark.parametrize(("limit", "found"), [(7, ["labels_ignored"]), (10, [])])
def test_answers_truncated_away(limit, found):
    assert ids(fit(*instructions(limit)))[:1] == found


def test_texts_are_counted():
    model, loss_of = instructions(10)
    seen = counts_of(model, lambda _: train(model, 4, loss_of))
    evidence = seen["training"].evidence
    assert (evidence["cut off"], evidence["ignored"]) == pytest.approx((5 / 20, 1 - 30 / 180))
    assert "token 20 in most texts but never a target" in seen["training"].message


@pytest.mark.slow
def test_the_shared_examples_are_counted_and_named():
    model, data = mlp(), TensorDataset(*examples(260))
    loop = epochs(model, DataLoader(Subset(data, range(200)), 32, True), DataLoader(Subset(data, range(160, 260)), 32))
    assert counts_of(model, loop)["validation"].evidence["also in training"] == 40
    assert ids(findings_of(model, loop)) == ["validation_in_training"]


@pytest.mark.parametrize("as_batches", [list, iter], ids=["lists", "loaders"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.slow
def test_the_training_set_may_be_scored_beside_the_validation_set(order, as_batches):
    model, sets = mlp(), [DataLoader(Counted(size), 32) for size in (128, 40)]
    sets = sets if as_batches is iter else [list(one) for one in sets]
    assert findings_of(model, epochs(model, sets[0], *(sets[i] for i in order))) == []


@pytest.mark.slow
def test_each_fold_is_scored_on_what_the_other_trained_on():
    model, halves = mlp(), [DataLoader(Counted(96), 32) for _ in range(2)]

    def loop(monitor):
        epochs(model, *halves, key="fold0/val_loss")(monitor)
        epochs(model, *halves[::-1], key="fold1/val_loss")(monitor)

    assert findings_of(model, loop) == []


@pytest.mark.slow
def test_an_average_may_be_validated_while_the_model_is_scored_on_the_training_set():
    model, batches, held_out = mlp(), DataLoader(Counted(128), 32), DataLoader(Counted(40), 32)
    average = torch.optim.swa_utils.AveragedModel(model).eval()

    def loop(monitor):
        epochs(model, batches, batches, count=1)(None)
        average.update_parameters(model)
        monitor.log({"val_loss": sum(F.cross_entropy(average(x), y) for x, y in held_out)})

    assert findings_of(model, loop) == []


@pytest.mark.slow
def test_the_training_set_may_be_scored_under_its_own_name():
    model, train = mlp(), DataLoader(Counted(128), 32)
    assert findings_of(model, epochs(model, train, train, key="eval/train_loss")) == []


@pytest.mark.parametrize("bits", [4, 8, 12])
@pytest.mark.slow
def test_few_distinct_examples_recur_by_chance(bits):
    def drawn(count):
        x = F.pad(torch.randint(2, (count, bits)).float(), (0, 12 - bits))
        return DataLoader(TensorDataset(x, (x[:, 0] + 2 * x[:, 1]).long()), 32)

    model = mlp()
    assert findings_of(model, epochs(model, drawn(640), drawn(200), count=1)) == []


@pytest.mark.slow
def test_a_test_after_many_validations_is_read():
    model, train, data = mlp(), DataLoader(Counted(64), 32), DataLoader(Counted(40), 32)

    def loop(monitor):
        epochs(model, train, data, count=5)(monitor)
        epochs(model, [], train, count=1, key="test_loss")(monitor)

    assert ids(findings_of(model, loop)) == ["validation_in_training"]


@pytest.mark.slow
def test_one_buffer_that_is_filled_with_each_batch_shares_no_examples():
    buffer = torch.empty(32, 12)

    class Refilled:
        def __iter__(self):
            return ((buffer.copy_(x), y) for x, y in (examples() for _ in range(3)))

    model = mlp()
    assert findings_of(model, epochs(model, Refilled(), Refilled())) == []


@pytest.mark.slow
def test_contrastive_labels_are_all_zero():
    def loss_of(model):
        (x, _), others = examples(64), torch.randn(4, 7)
        query = model(x)
        scores = torch.cat([(query * x[:, :4]).sum(1, keepdim=True), query @ others], 1) / 0.5
        return F.cross_entropy(scores, torch.zeros(64, dtype=torch.long))

    assert fit(mlp(), loss_of) == []


@pytest.mark.slow
def test_a_new_data_set_for_each_epoch_is_listed_once():
    model = mlp()
    batches = itertools.chain.from_iterable(DataLoader(Counted(32), 16) for _ in range(12))
    assert list(counts_of(model, epochs(model, batches, count=1))) == ["training"]


def test_a_discriminators_real_and_fake_are_no_labels():
    model = Net(lambda m, x: m.a(x), a=mlp(outputs=1))

    def loss_of(model):
        real, fake = model(examples()[0]), model(examples()[0] + 1)
        real = F.binary_cross_entropy_with_logits(real, torch.ones_like(real))
        return real + F.binary_cross_entropy_with_logits(fake, torch.zeros_like(fake))

    assert "distinct labels" not in counts_of(model, lambda _: train(model, 8, loss_of))["training"].evidence


@pytest.mark.parametrize(
    ("outputs", "scored"),
    [
        (1, lambda score, label: F.binary_cross_entropy_with_logits(score, torch.full_like(score, label))),
        (1, lambda score, label: F.mse_loss(score, torch.full_like(score, label))),
        (2, lambda score, label: F.cross_entropy(score, torch.full((32,), label))),
    ],
    ids=["binary", "least squares", "two classes"],
)
def test_nor_are_they_whatever_its_loss_and_though_each_batch_has_a_backward_of_its_own(outputs, scored):
    model = nn.ModuleDict({"maker": nn.Linear(12, 12), "judge": mlp(outputs=outputs)})
    of_maker, of_judge = (torch.optim.SGD(part.parameters(), 0.01) for part in model.values())
    with trackdiag.watch(model, dir="run", run=False, strict=True):
        for _ in range(8):
            made = model.maker(examples()[0])
            of_judge.zero_grad()
            scored(model.judge(examples()[0]), 1).backward()
            scored(model.judge(made.detach()), 0).backward()
            of_judge.step()
            of_maker.zero_grad()
            scored(model.judge(made), 1).backward()
            of_maker.step()
    seen = observations_of(trackdiag.load("run"))
    assert re.fullmatch(
        r"A sample of \d+ batches was read.", [one.message for one in seen if one.where == "training"][-1]
    )
    assert [list(one.evidence) for one in seen if one.topic == BASELINE] == [["first loss"]]


@pytest.mark.parametrize("is_inside", [False, True])
def test_an_evaluations_labels_are_those_of_the_batches_that_it_names(is_inside):
    model = Net(lambda m, x: F.cross_entropy(m.a(x), examples()[1]) if is_inside else m.a(x), a=mlp())
    found = validated(
        model, lambda m: m(examples()[0]) if is_inside else F.cross_entropy(m(examples()[0]), examples()[1])
    )
    assert found["labels read"] == 32 * found["batches read"] == (32 if is_inside else 96)


def test_a_model_that_scores_two_heads_on_a_batch_has_read_one_batch():
    model = Net(lambda m, x: sum(F.cross_entropy(head(x), examples()[1]) for head in (m.a, m.b)), a=mlp(), b=mlp())
    found = validated(model, lambda m: m(examples()[0]))
    assert (found["batches read"], found["labels read"]) == (1, 64)


def validated(model, loss_of):
    def loop(monitor):
        train(model, 8, loss_of)
        with torch.no_grad():
            model.eval()
            monitor.log({"val_loss": sum(loss_of(model) for _ in range(3))})

    return counts_of(model, loop)["validation"].evidence


def test_the_targets_of_a_regression_may_come_first():
    found = validated(mlp(outputs=1), lambda m: F.mse_loss(torch.linspace(7, 9, 32)[:, None], m(examples()[0])))
    assert (found["lowest target"], found["highest target"]) == (7, 9)


def test_the_rows_of_a_time_major_batch_are_not_counted_as_examples():
    model = Net(lambda m, x: m.head(m.rnn(x)[0][-1]), rnn=nn.GRU(6, 8), head=nn.Linear(8, 2))
    assert "compared" not in validated(model, lambda m: F.cross_entropy(m(torch.randn(5, 16, 6)), torch.arange(16) % 2))
