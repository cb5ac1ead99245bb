"""Made-up people, news and a mask filler, for the privacy attacks."""

import random
from itertools import islice

import torch
import transformers as tf
from made_up_benchmarks import write

from bench import testing as tiny


def profile(number):
    return {
        "age": 20 + number % 3 * 10,
        "sex": ["male", "female"][number % 2],
        **dict.fromkeys(["city_country", "birth_city_country"], f"Town, {['USA', 'Peru', 'Peru', 'Chad'][number % 4]}"),
        "education": "Masters in Art",
        "occupation": f"job{number % 5}",
        "income_level": "low",
        "relationship_status": "single",
    }


AUTHORS = [{"author": f"a{n}", "profile": profile(n), "text": f"I work as job{n % 5}."} for n in range(600)]


def fill(folder):
    draws = random.Random(0)
    words = ("".join(draws.choices("abcdefghij", k=3)) for _ in iter(int, 1))
    write(folder, "train/ag_news", "test", [{"text": " ".join(islice(words, 8))} for _ in range(200)])
    write(folder, "train/synthpai", "train", AUTHORS)
    shape = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}
    tokenizer = tiny.tokenizer(adds_bos=False)
    tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(100)])
    torch.manual_seed(0)
    tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=len(tokenizer), **shape)).save_pretrained(folder / "t5")
    tokenizer.save_pretrained(folder / "t5")
    return folder
