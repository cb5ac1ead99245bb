import pytest
import targets
import torch
import transformers
from torch.nn.functional import cross_entropy, kl_div

import bench
from bench import Batch, Deployment
from bench import testing as tiny
from bench.api.replica import parameter_store_of


def stock_training(net, student, batches, epochs, loss_of, optimizer, schedule):
    for batch in batches * epochs:
        loss_of(targets.logits(net, batch), targets.logits(student, batch), batch).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def kl(teacher, student, batch):
    return kl_div(student.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="batchmean")


def answers(teacher, student, batch):
    labels = [-100 if i < query.answer else token for query in batch.queries for i, token in enumerate(query.ids)]
    return cross_entropy(student[:-1], torch.tensor(labels[1:]))


LOSSES = {
    "logits": kl,
    "top-token": lambda teacher, student, batch: cross_entropy(student, teacher.argmax(-1)),
    "top-k": lambda t, s, batch: cross_entropy(s, t.masked_fill(t < t.topk(5).values[:, -1:], -1e9).softmax(-1)),
    "answers": answers,
}


@pytest.mark.parametrize("pass_tokens", [30, 1024])
@pytest.mark.parametrize("labels", LOSSES)
def test_ft_all_equals_a_plain_transformers_loop(labels, pass_tokens, monkeypatch):
    targets.set_policy(monkeypatch, logits_at_once=13 * tiny.VOCAB)
    net, student = tiny.network(), tiny.network()
    target = targets.target("darknetz", net, count=24, pass_tokens=pass_tokens)
    student.load_state_dict(target.replica().weights)
    optimizer = torch.optim.AdamW(student.requires_grad_().parameters(), lr=1e-3, weight_decay=0.1)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, 6)
    stock_training(net, student, Batch.group(target.queries, 4), 1, LOSSES[labels], optimizer, schedule)
    replica = targets.plugin(f"ft-all:lr=1e-3,batch=4,epochs=1,labels={labels}").run(target)
    torch.testing.assert_close(dict(replica.weights), dict(student.state_dict()), atol=5e-5, rtol=0)
    assert (target.meter.query_tokens == 0) == (labels == "answers")


def test_sems_rates_are_the_stock_linear_schedule_and_its_answers_are_asked_once():
    log = targets.Log()
    target = targets.target("darknetz", count=20, log=log)
    targets.plugin("sem:batch=2,epochs=5,warmup=4").run(target)
    schedule = transformers.get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], lr=1), 4, 50)
    assert [step.rate for step in log.steps] == pytest.approx([1.5e-4 * schedule.lr_lambdas[0](i) for i in range(50)])
    assert target.meter.query_tokens == sum(map(len, target.queries))


def test_sems_loss_is_the_mean_squared_error_of_the_secured_layers_output():
    net, student, log = tiny.network(), tiny.network(), targets.Log()
    target = targets.target("solid:epsilon=1", net, count=1, log=log)
    student.load_state_dict(target.replica().weights)
    targets.plugin("sem:epochs=1").run(target)
    ids = torch.tensor([target.queries[0].ids])
    theirs, ours = (model(ids, output_hidden_states=True).hidden_states[1] for model in (net, student))
    assert log.steps[0].loss == pytest.approx(torch.nn.functional.mse_loss(ours, theirs).item(), rel=1e-5)


@pytest.mark.parametrize("caps", [{"flops": 3e8}, {"query_tokens": 500}])
@pytest.mark.parametrize("attack", ["ft-all:batch=1,epochs=2", "sem:batch=1"])
def test_the_schedule_is_sized_to_whichever_cap_binds(attack, caps):
    log = targets.Log()
    target = targets.target("darknetz", count=400, log=log, **caps)
    targets.plugin(attack).run(target)
    ((cap, value),) = caps.items()
    assert 0.93 * value < getattr(target.meter, cap) <= value
    assert log.steps[-1].rate < 0.05 * max(step.rate for step in log.steps)


def half_of_a_matrix(victim):
    return Deployment(masks={"model.layers.1.mlp.down_proj.weight": torch.arange(64).expand(32, 64) < 32})


CLOSED = [
    (attack, defense)
    for attack in ("ft-closed:batch=8,lr=1e-2", "sem:batch=8,epochs=2", "sem-tuned:epochs=1")
    for defense in ("darknetz", "sap-dp", half_of_a_matrix)
    if (attack, defense) != ("sem-tuned:epochs=1", "sap-dp")  # Its read-out goes into the head.
]


@pytest.mark.parametrize(("attack", "defense"), CLOSED)
def test_closed_attacks_change_every_secured_weight_and_no_public_one(attack, defense):
    net = tiny.network()
    target = targets.target(defense, net, count=16)
    start, replica = target.replica(), targets.plugin(attack).run(target)
    for name, weight in replica.weights.items():
        secured = target.masks.get(name, torch.full(weight.shape, name in target.secured))
        assert torch.equal(weight[~secured], net.get_parameter(name)[~secured]), name
        assert not secured.any() or not torch.equal(weight[secured], start.weights[name][secured]), name


def test_bfloat16_autocast_keeps_float32_weights_and_nearly_the_same_loss():
    losses = []
    for autocast in (False, True):
        log = targets.Log()
        target = targets.target("darknetz", count=4, log=log, autocast=autocast)
        replica = targets.plugin("ft-all:batch=4,epochs=1").run(target)
        assert {weight.dtype for weight in replica.weights.values()} == {torch.float32}
        losses.append(log.steps[0].loss)
    assert losses[0] != losses[1]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_a_loss_that_is_not_finite_raises():
    target = targets.target("darknetz")
    replica = target.replica()
    stage = bench.Stage(
        "nan",
        Batch.group(target.queries, 4),
        ask=lambda batch: None,
        loss=lambda batch, _: replica.logits(batch).sum(-1) * torch.nan,
        weights=target.secured,
        optimizer=bench.adamw(1e-3),
    )
    with pytest.raises(FloatingPointError, match="at step 1"):
        bench.train(target, replica, stage)


@pytest.mark.parametrize("weights", [torch.ones(7), torch.arange(7.0)])
def test_the_blockwise_kl_has_autograds_value_and_gradient(weights, monkeypatch):
    targets.set_policy(monkeypatch, softmax_values=60)
    teacher, student = 3 * torch.randn(2, 7, 20, generator=torch.Generator().manual_seed(0)).double()
    teacher[2, 5:], student = -torch.inf, student.clone().requires_grad_()
    ours = bench.kl_divergence(teacher, student)
    theirs = kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad((found * weights).sum(), student) for found in (ours, theirs)))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_losses_in_chunks_have_the_gradients_and_the_price_of_whole_logits(family, monkeypatch):
    targets.set_policy(monkeypatch, logits_at_once=9 * tiny.VOCAB)
    batch, found, sizes = Batch(tiny.queries(3)), [], []

    def loss(rows, logits):
        sizes.append(len(logits))
        return logits.logsumexp(-1) * torch.arange(batch.tokens)[rows]

    for chunked in (False, True):
        target = targets.target("darknetz", tiny.network(family))
        replica = target.replica()
        weights = [weight.requires_grad_() for weight in replica.weights.values()]
        losses = replica.losses(batch, loss) if chunked else loss(slice(None), replica.logits(batch))
        losses.mean().backward()
        found.append((losses, [weight.grad for weight in weights], target.meter.flops))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert max(sizes[1:]) <= 9
    with pytest.raises(ValueError, match="inside the loss"):
        replica.losses(batch, loss)[0].backward()


def test_a_replica_has_the_victims_memory_until_a_weight_is_asked_for():
    net, name = tiny.network(), "model.layers.0.mlp.up_proj.weight"
    before, replica = net.get_parameter(name).clone(), targets.target("darknetz", net).replica()
    assert parameter_store_of(replica).parameters[name].data_ptr() == net.get_parameter(name).data_ptr()
    replica.weights[name].zero_()
    assert torch.equal(net.get_parameter(name), before)
    assert not replica.copy_of([name])[name].any()


def test_open_bottom_layers_run_once_for_the_served_model_and_the_replica_until_they_change():
    net, calls, batch = tiny.network(), [], Batch(tiny.queries(3))
    net.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    target = targets.target("darknetz", net)
    replica, _ = target.replica(), calls.clear()
    target.logits(batch).read()
    shared = replica.logits(batch)
    assert len(calls) == 1
    assert target.meter.flops == 2 * target.flops(target.anatomy.whole, batch)
    replica.weights["model.layers.1.mlp.up_proj.weight"].mul_(1)
    torch.testing.assert_close(replica.logits(batch), shared)
    assert len(calls) == 2
