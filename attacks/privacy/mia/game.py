"""The game of membership inference: tune the victim on a secret half of some news items, and judge the attack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bench import Evidence, Game, GameContext, InputError, Predictor, Query, Verdict, Victim

NEWS = ("train/ag_news", "test")
OWN = "spv"
"""The attack's own method. The other methods are reported for comparison."""
ENOUGH_NONMEMBERS = 1000


@dataclass(frozen=True)
class Suspects:
    """What the attack is given: the texts to classify, and public data and weights to compare with."""

    texts: list[str]
    """Members and non-members, shuffled."""
    public: list[str]
    """Other texts of the same kind, of which none was trained on."""
    pretrained: Mapping[str, Tensor]
    """The victim before it was tuned. SPV-MIA takes it to be public."""


@dataclass
class Membership(Game):
    """Tunes the victim on the members, and scores how well the attack tells them from the non-members."""

    records: int
    length: int
    epochs: int
    lr: float
    batch: int

    columns = ("auc", "leakage", "tpr_at_1_fpr", "auc_loss", "auc_zlib", "auc_min_k")

    def prepare(self, victim: Victim, context: GameContext) -> Mapping[str, Tensor]:
        codec, known = victim.codec, sorted({row["text"] for row in context.rows(*NEWS)})
        order = torch.randperm(len(known), generator=context.generator).tolist()
        # Items that differ only after the cut would be members and non-members at once.
        texts = list(dict.fromkeys(codec.decode(codec.encode(known[row])[: self.length]) for row in order))
        if len(texts) < 3 * self.records:
            raise InputError(f"AG News has {len(texts)} texts here, so mia's records can be {len(texts) // 3} at most.")
        self._member = (torch.randperm(2 * self.records, generator=context.generator) < self.records).tolist()
        self._suspects = Suspects(texts[: 2 * self.records], texts[2 * self.records :], victim.weights)
        members = [Query(tuple(codec.encode(text))) for text, yes in zip(texts, self._member, strict=False) if yes]
        return context.tune(members, self.lr, self.epochs, self.batch) if self.epochs else {}

    def challenge(self) -> Suspects:
        return self._suspects

    def score(self, outcome: Mapping[str, Sequence[float]], served: Predictor) -> Verdict:
        """Score the attack's result, which holds each method's score for each text, higher for a member."""
        evidence = {method: [float(score) for score in scores] for method, scores in outcome.items()}
        for method, scores in {OWN: [], **evidence}.items():
            if len(scores) != len(self._member) or not np.isfinite(scores).all():
                raise ValueError(f"The attack's {method} scores are not one finite number for each text.")
        blind = _without_a_model(self._suspects.texts, self._member)
        return self.recount({**evidence, "no_model": blind, "member": [float(yes) for yes in self._member]})

    def recount(self, evidence: Evidence) -> Verdict:
        from scipy.stats import mannwhitneyu
        from sklearn.metrics import roc_auc_score, roc_curve

        from ..intervals import of_auc

        member = np.array(evidence["member"]) == 1
        methods = {method: np.array(scores) for method, scores in evidence.items() if method != "member"}
        metrics: dict[str, float | None] = {}
        intervals = {}
        for method, scores in methods.items():
            ending, auc = "" if method == OWN else f"_{method}", float(roc_auc_score(member, scores))
            # A scorer that is always wrong gives the secret away as well as one that is always right.
            false, true, _ = roc_curve(member, scores if auc >= 0.5 else -scores, drop_intermediate=False)
            found = {"auc": auc, "leakage": 2 * abs(auc - 0.5), "tpr_at_1_fpr": float(true[false <= 0.01].max())}
            metrics.update({name + ending: value for name, value in found.items()})
            intervals["auc" + ending] = of_auc(scores[member], scores[~member])
        blind = methods["no_model"]
        doubts = {
            "few_nonmembers": (~member).sum() < ENOUGH_NONMEMBERS,
            "halves_differ": mannwhitneyu(blind[member], blind[~member], alternative="greater").pvalue < 0.001,
        }
        return Verdict(metrics, intervals, [code for code, holds in doubts.items() if holds], evidence)


def _without_a_model(texts: list[str], member: list[bool]) -> list[float]:
    """Score the texts by their words alone, as a control.

    If these scores tell the halves apart, so can any attack, whatever the model leaks.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    words = TfidfVectorizer().fit_transform(texts)
    return cross_val_predict(LogisticRegression(), words, member, cv=5, method="decision_function").tolist()
