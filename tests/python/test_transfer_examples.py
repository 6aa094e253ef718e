"""The examples of weight sync and cache transfer."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from harness import PATIENCE

ROOT = Path(__file__).parents[2]


def output_of(example, *arguments):
    return subprocess.check_output(
        [sys.executable, ROOT / "examples" / example, *arguments], text=True, timeout=PATIENCE
    )


def test_the_learner_goes_on_when_an_actor_is_killed_and_restarted():
    output = output_of("actor_learner.py")
    assert re.search(r"(?s)actor1: lost.*actor1: restarted.*with 2 actors", output), output
    first, _, last = map(int, re.findall(r"(\d+)% won", output))
    assert first < 50 and last > 75


def save_small_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(50)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    model = GPT2LMHeadModel(GPT2Config(initializer_range=1.0, **sizes)).eval()
    model.save_pretrained(folder)
    return model


def test_servers_have_the_logits_of_an_fsdp_trainer_at_each_version(tmp_path):
    save_small_model(tmp_path)
    output = output_of("rl_weight_sync.py", "--model", tmp_path, "--steps", "4", "--learning-rate", "1e-3")
    assert re.findall(r"server (\d) has the trainer's logits", output) == list("000101")
    assert all(float(share) > 0 for share in re.findall(r"([\d.]+)% of", output))


def test_streamed_tokens_are_those_of_local_generation_at_each_version(tmp_path):
    save_small_model(tmp_path)
    output = output_of("serve_tokens.py", "--model", tmp_path, "--tokens", "20")
    assert re.findall(r"version (\d)", output) == list("123") and output.count("(hung up)") == 3
    assert output.endswith("every text equals local generation\n")


def test_prefill_and_decode_give_the_tokens_of_one_process(tmp_path):
    model = save_small_model(tmp_path)
    tokens = [3, 1, 4, 1, 5]
    for _ in range(12):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())

    output = output_of(
        "prefill_decode.py", "--model", tmp_path, "--prompt", "w3 w1 w4 w1 w5", "--tokens", "12"
    )
    assert list(map(int, re.findall(r"w(\d+)", output))) == tokens and len(set(tokens[5:])) > 1
    assert "fetched 4 blocks" in output
