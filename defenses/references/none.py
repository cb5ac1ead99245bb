from bench import Context, Defense, Deployment, Victim


class NoDefense(Defense):
    """Ship every weight: the upper reference."""

    name = "none"

    def protect(self, victim: Victim, context: Context) -> Deployment:
        return Deployment()
