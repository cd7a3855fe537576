"""A prepared module or optimizer that cannot be captured runs in Python, and `generate` keeps its cache split."""

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwright as sw
from tests.frontends.breaks.test_steps import SignDescent, embedding, gated
from tests.frontends.prepare.rig import check, preparing, small_results_sharded
from tests.integration.loops.rig import batch, loss_of, network, train_step
from tests.oracle import cluster, no_narrowing
from tests.sampling import sample


def break_in_forward(prepare):
    model = gated()
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    return [train_step(model, optimizer, *batch(number)).item() for number in range(3)], (model, optimizer)


def break_in_step(prepare):
    model = network()
    model, optimizer = prepare(model, SignDescent(model.parameters()))
    return [train_step(model, optimizer, *batch(number)).item() for number in range(3)], (model, optimizer)


def sparse_gradients(prepare):
    model = embedding()
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    return [train_step(model, optimizer, *[batch(number)[1]] * 2).item() for number in range(2)], (model, optimizer)


def line_search(prepare):
    model = network()
    model, optimizer = prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, *batch(0))).backward()
        return loss.detach()

    return [optimizer.step(closure).item() for _ in range(2)], (model,)


LOOPS = [break_in_forward, break_in_step, sparse_gradients, line_search]


@pytest.mark.parametrize("loop", sample(LOOPS, [break_in_step]))
def test_in_one_process(loop):
    check(loop, tolerance=1e-7)


@pytest.mark.parametrize("loop", sample(LOOPS, []))
def test_on_unequal_ranks(ranks, loop):
    check(loop, ranks, tolerance=1e-7)


def test_a_break_is_explained_or_raised():
    model = preparing()(gated())
    model(batch(0)[0])
    assert "model has run in Python 1 time," in sw.loop_of(model).explain()
    with pytest.raises(sw.Error, match=r"test_steps.py:\d+: this reads a tensor's value"):
        preparing(fullgraph=True)(gated())(batch(0)[0])


CONFIG = transformers.LlamaConfig(
    vocab_size=96, hidden_size=96, intermediate_size=384, num_attention_heads=6, num_hidden_layers=1, eos_token_id=None
)
PROMPT = torch.arange(1, 9).view(2, 4)
TOKENS = 12


def generate(model, **options):
    mask = torch.ones_like(PROMPT)
    return model.generate(PROMPT, attention_mask=mask, max_new_tokens=TOKENS, do_sample=False, **options)


def generate_on_rank(folder, way, memory, options):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(CONFIG).double().eval()
    settings = {"cluster": cluster([5, 3, 2]), "memory": memory, "backend": "reference", "tune": 0}
    with no_narrowing(), small_results_sharded():
        run = sw.parallelize(generate, **settings) if way == "decorated" else generate
        model = sw.prepare(model, **settings) if way == "prepared" else model
        sw.load(folder, model=model)
        tokens = run(model, **options)
    history = run._split_pieces.engine.history if way == "decorated" else sw.loop_of(model)._history
    runs = [record.runs for record in history.programs.values()]
    held = sum(x.shard.local.nbytes for x in model.parameters())
    return tokens.tolist(), held, runs, history._gathered_bytes.total() if dist.get_rank() == 0 else 0


@pytest.mark.parametrize("way", sample(["prepared", "decorated", "beams"], ["prepared"]))
def test_a_model_that_fits_on_no_rank_generates_with_a_cache(ranks, tmp_path, way):
    model, options = transformers.LlamaForCausalLM(CONFIG).double().eval(), {"num_beams": 2} if way == "beams" else {}
    sw.save(tmp_path / "model", model=model)
    with no_narrowing():
        expected = generate(model, **options).tolist()
    memory = int(0.7 * sum(x.nbytes for x in model.parameters()))
    everyone = ranks(3).run(generate_on_rank, tmp_path / "model", "prepared" if options else way, memory, options)
    for tokens, held, runs, gathered in everyone:
        assert tokens == expected and held < memory
        assert options or sum(count == 1 for count in runs) <= 7 < TOKENS - 2  # Only the first tokens compile.
        assert options or gathered < PROMPT.numel() * CONFIG.hidden_size * 8  # Less than the first keys.
