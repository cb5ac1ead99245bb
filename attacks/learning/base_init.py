from bench import Need, Outline, Replica, Sketch, Target, Work

from .sem_tuned.attack import SEMTuned


class BaseInit(SEMTuned):
    """Fill the secured weights from the public model that the victim was tuned from, then train as `sem-tuned`."""

    name = "base-init"
    version = 2
    needs = frozenset({Need.BASE, Need.LOGITS})

    first_rate = 0.004  # The weights start close to the victim's.

    def run(self, target: Target) -> Replica:
        assert target.base is not None
        replica = target.replica()
        for name in target.secured:
            start = target.base[name].to(replica.weights[name])
            if name in target.masks:
                start = start.where(target.masks[name].to(replica.device), replica.weights[name])
            replica.load({name: start})
        return self.learn(target, replica)

    def workload(self, sketch: Sketch, outline: Outline) -> list[Work]:
        return self.learning(sketch, outline)
