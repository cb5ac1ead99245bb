from bench import Attack, Init, Replica, Target


class Untrained(Attack):
    """Keep the public weights and draw the secured ones at random: the floor that every attack must beat."""

    name = "untrained"
    blind = True

    init: Init = "xavier"
    """How secured matrices are drawn: `xavier`, or `model` for the model's own initialiser."""

    def run(self, target: Target) -> Replica:
        return target.replica(self.init)
