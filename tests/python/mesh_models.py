"""Tiny models of transformers, and their training with DDP. Under torchrun it saves what each rank gets."""

import sys

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

NAMES = "gpt2", "llama", "bert"
VOCABULARY, LENGTH = 32, 8


def make_model(name, dropout=0.0, attention="sdpa"):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shared |= {"attn_implementation": attention, "use_cache": False, "bos_token_id": 1, "eos_token_id": 1}
    if name == "gpt2":
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shared, **rates))
    elif name == "llama":
        config = transformers.LlamaConfig(**shared, intermediate_size=32, attention_dropout=dropout)
        model = transformers.LlamaForCausalLM(config)
    else:
        rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
        model = transformers.BertForMaskedLM(transformers.BertConfig(**shared, **rates, intermediate_size=32))
    model.gradient_checkpointing_enable()
    return model


def make_batches():
    """For two ranks, of which only the second has padding."""
    generator, batches = torch.Generator().manual_seed(1), []
    for step in range(3):
        tokens = torch.randint(2, VOCABULARY, (4, LENGTH), generator=generator)
        mask = torch.ones_like(tokens)
        mask[2, : step + 1] = mask[3, -2:] = 0
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)})
    return batches


def make_optimizer(model):
    # With a smaller epsilon, it would blow up the rounding errors of gradients that should be zero.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def step(model, optimizer, batch, average=lambda: None):
    optimizer.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    average()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return loss.detach()


class Trainer:
    def __init__(self, name, dropout, ranks=None):
        group = ranks and ranks.group("gpu")
        self.model = DistributedDataParallel(make_model(name, dropout), process_group=group)
        self.optimizer, self.losses = make_optimizer(self.model), []
        torch.manual_seed(dist.get_rank())

    def step(self, batch):
        self.losses.append(step(self.model, self.optimizer, batch))

    def outcome(self):
        return self.losses, dict(self.model.module.state_dict())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    outcomes = {}
    for name in NAMES:
        for dropout in 0.0, 0.1:
            trainer = Trainer(name, dropout)
            for batch in make_batches():
                trainer.step({key: value.chunk(2)[dist.get_rank()] for key, value in batch.items()})
            outcomes[name, dropout] = trainer.outcome()
    torch.save(outcomes, f"{sys.argv[1]}/{dist.get_rank()}")
    dist.barrier()
    dist.destroy_process_group()
