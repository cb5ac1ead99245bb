"""A tiny victim that has learnt a small task, so that whole runs give scores above chance."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

import bench
from bench import testing as tiny

KEYS, VALUES = "abcdefgh", "STUVWXYZ"


def rows(numbers):
    return [{"prompt": f"{n} {KEYS[n * 5 % 8]}", "answer": VALUES[n * 5 % 8]} for n in numbers]


def write(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


def train_victim(folder):
    net, tokenizer = tiny.network().requires_grad_(), tiny.tokenizer()
    ids = torch.tensor([[*tokenizer.encode("{prompt} {answer}".format(**row)), 2] for row in rows(range(100, 1000))])
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for batch in ids.repeat(5, 1).split(30):
        net(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class World:
    model: Path
    queries: Path
    eval_data: Path

    @classmethod
    def build(cls, folder):
        queries = write(folder / "queries.jsonl", rows(range(100, 500)))
        return cls(train_victim(folder / "victim"), queries, write(folder / "items.jsonl", rows(range(600, 664))))

    def settings(self, **changes):
        files = {"model": str(self.model), "queries": str(self.queries), "eval_data": str(self.eval_data)}
        small = {"fidelity_tokens": 256, "milestones": [], "flops": 4e8, "autocast": False}
        return {"profile": "offline", **files, **small, **changes}

    def run(self, defenses, attacks, out, **changes):
        return bench.run(defenses, attacks, out=out, **self.settings(**changes))

    def flags(self, **changes):
        settings = self.settings(**changes).items()
        return [word for key, value in settings for word in ("--set", f"{key}={json.dumps(value)}")]
