"""Wherever float16 overflows, the user is told the cause and the fix."""

import pytest
import torch
from world import rows, write

import bench
from bench import testing as tiny
from bench.metrics.fidelity import Fidelity
from bench.models.codec import Codec
from bench.models.forward import examine

RARE = "~"
FIX = "overflows above 65,504. Give --dtype bfloat16"


def overflowing(family="llama"):
    """A network in which one token, and no other, drives a unit of the first MLP past float16's range."""
    net = tiny.network(family, tie_word_embeddings=False)
    embeddings, layer = net.get_input_embeddings().weight, net.model.layers[0]
    embeddings[:, 0], layer.self_attn.o_proj.weight[0] = 0, 0
    embeddings[tiny.tokenizer().encode(RARE)[-1], 0] = 50
    for matrix in (layer.mlp.gate_proj, layer.mlp.up_proj):
        matrix.weight[0], matrix.weight[0, 0] = 0, 100
    return net


USES = {
    "scoring": lambda model, ids: bench.likelihoods(model, [bench.encode_pair(model.codec, f"a{RARE}", "b")]),
    "generation": lambda model, ids: bench.generate(model, [ids], 2),
    "fidelity": lambda model, ids: Fidelity(examine(model.net), [bench.Query(tuple(ids))]).measure(model),
}


@pytest.mark.parametrize("use", USES)
def test_each_use_fails_in_float16_and_works_in_the_dtype_that_is_advised(use):
    codec = Codec(tiny.tokenizer())
    ids = codec.encode(f"a{RARE}b")
    with pytest.raises(bench.InputError, match=FIX):
        USES[use](bench.Predictor(overflowing().half(), codec), ids)
    assert USES[use](bench.Predictor(overflowing().bfloat16(), codec), ids)


def test_an_overflow_in_the_head_alone_is_found():
    net = tiny.network(tie_word_embeddings=False).half()
    network = examine(net)
    net.lm_head.weight[5:7] = torch.tensor([[6e4], [-6e4]])
    with pytest.raises(bench.InputError, match=FIX):
        network.run(network.anatomy.whole, bench.Batch(tiny.queries(4)))


def test_a_cell_whose_queries_alone_overflow_fails_with_no_traceback(world, command, tmp_path):
    overflowing().save_pretrained(tiny.save(tmp_path / "model"))
    queries = write(tmp_path / "rare.jsonl", [{**row, "prompt": RARE + row["prompt"]} for row in rows(range(100, 500))])
    flags = world.flags(model="model", queries=str(queries), dtype="float16", limit=4)
    status, out, err = command("run", "--defense", "darknetz", "--attack", "sem", "--wandb", "off", *flags)
    assert status == 2
    assert FIX in " ".join((out + err).split())
    assert "Traceback" not in err
