"""A tensor-parallel engine in the layout of vLLM and SGLang gives the logits of the trainer's model."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from manual import program

import tensorway
from tensorway import weights
from tensorway.integrations import fused

PATIENCE = 60
HIDDEN, HEADS, KV_HEADS, WIDTH, INNER, VOCABULARY = 32, 8, 2, 6, 48, 70
PADDED_VOCABULARY = 128


class LoadedParameter(torch.nn.Parameter):
    """As in the engines, a subclass with attributes."""


def make_trainer(tied):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=WIDTH,
        intermediate_size=INNER,
        vocab_size=VOCABULARY,
        num_hidden_layers=1,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=tied,
    )
    return transformers.LlamaForCausalLM(config).eval()


def make_rank(size, tied):
    """Only the parameters, under the engines' names."""
    qkv = (HEADS // size + 2 * max(1, KV_HEADS // size)) * WIDTH
    shapes = {"model.embed_tokens": (PADDED_VOCABULARY // size, HIDDEN), "model.norm": (HIDDEN,)}
    shapes["lm_head"] = shapes["model.embed_tokens"]
    for name, shape in {
        "input_layernorm": (HIDDEN,),
        "self_attn.qkv_proj": (qkv, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS // size * WIDTH),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_up_proj": (2 * INNER // size, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER // size),
    }.items():
        shapes[f"model.layers.0.{name}"] = shape
    rank = torch.nn.ModuleDict()
    for name, shape in shapes.items():
        module = rank
        for step in name.split("."):
            if step not in module:
                module[step] = torch.nn.ModuleDict()
            module = module[step]
        module.weight = LoadedParameter(torch.zeros(shape), requires_grad=False)
        module.weight.weight_loader = print
        if name.endswith("proj"):
            module.bias = LoadedParameter(torch.zeros(shape[0]), requires_grad=False)
    if tied:
        rank.lm_head.weight = rank.model.embed_tokens.weight
    return rank


def engine_logits(ranks, tokens, rotary):
    """A sum over the ranks stands for an all-reduce, and a concatenation for an all-gather."""
    layers = [rank.model.layers["0"] for rank in ranks]

    def norm(x, module):
        return F.rms_norm(x, (HIDDEN,), module.weight, eps=1e-6)

    def attend(x, layer):
        qkv = layer.self_attn.qkv_proj
        heads = F.linear(norm(x, layer.input_layernorm), qkv.weight, qkv.bias).unflatten(1, (-1, WIDTH))
        kv_heads = max(1, KV_HEADS // len(ranks))
        q, k, v = heads.transpose(0, 1).split([HEADS // len(ranks), kv_heads, kv_heads])
        cos, sin = rotary(x, torch.arange(len(x))[None])
        q, k = (t * cos + torch.cat([-t[..., WIDTH // 2 :], t[..., : WIDTH // 2]], -1) * sin for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.linear(mixed.transpose(0, 1).flatten(1), layer.self_attn.o_proj.weight)

    def feed_forward(x, layer):
        both = layer.mlp.gate_up_proj
        gate, up = F.linear(norm(x, layer.post_attention_layernorm), both.weight, both.bias).chunk(2, 1)
        return F.linear(F.silu(gate) * up, layer.mlp.down_proj.weight)

    x = torch.cat([rank.model.embed_tokens.weight for rank in ranks])[tokens]
    x = x + sum(attend(x, layer) for layer in layers) + layers[-1].self_attn.o_proj.bias
    x = x + sum(feed_forward(x, layer) for layer in layers) + layers[-1].mlp.down_proj.bias
    logits = [F.linear(norm(x, rank.model.norm), rank.lm_head.weight) for rank in ranks]
    return torch.cat(logits, 1)[:, :VOCABULARY]


# With 4 or 8 ranks, neighbours share a key head, and the last ranks hold only padding of the vocabulary.
@pytest.mark.parametrize(("size", "tied"), [(1, False), (2, True), (4, False), (8, True)])
@torch.no_grad()
def test_by_the_manuals_recipe_the_engine_follows_the_trainer(size, tied):
    trainer, ranks = make_trainer(tied), [make_rank(size, tied) for _ in range(size)]
    tokens = torch.randperm(VOCABULARY)
    recipe = {}
    exec(program("vLLM and SGLang"), recipe)
    workers = [recipe["WeightSync"]() for _ in ranks]
    for rank, (worker, model) in enumerate(zip(workers, ranks, strict=True)):
        worker.rank, worker.get_model = rank, lambda model=model: model
        worker.parallel_config = SimpleNamespace(tensor_parallel_size=size)
        worker.model_config = SimpleNamespace(hf_text_config=trainer.config)
    llm = SimpleNamespace(
        collective_rpc=lambda method, args=(): [getattr(worker, method)(*args) for worker in workers],
        reset_prefix_cache=lambda: None,
    )
    with weights.Publisher(trainer.state_dict()) as publisher:
        llm.collective_rpc("subscribe", args=(publisher.url,))
        for _ in range(2):
            for parameter in trainer.parameters():
                parameter.normal_(std=0.3)
            publisher.publish()
            recipe["refresh"](llm)
            logits = engine_logits(ranks, tokens, trainer.model.rotary_emb)
            torch.testing.assert_close(logits, trainer(tokens[None]).logits[0])


def test_another_layout_is_refused():
    trainer, model = make_trainer(False), make_rank(2, False)
    for rank, size, message in [(0, 1, "lack tokens"), (0, 4, "qkv_proj"), (0, 3, "share"), (2, 2, "rank")]:
        with pytest.raises(tensorway.InvalidArgument, match=message):
            fused.shards(model, trainer.config, rank, size)

    model.model.layers["0"].mlp.down_proj.weight_scale = torch.nn.Parameter(torch.ones(()))
    with (
        weights.Publisher(trainer.state_dict()) as publisher,
        weights.Subscriber(publisher.url, fused.shards(model, trainer.config, 0, 2)) as subscriber,
        pytest.raises(tensorway.InvalidArgument, match="weight_scale"),
    ):
        subscriber.update(publisher.publish(), PATIENCE)
