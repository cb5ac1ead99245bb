from bench import Context, Defense, Deployment, Victim


class DarkneTZ(Defense):
    """Secure the last decoder layer.

    DarkneTZ (Mo et al., 2020) as Huang et al. apply it to LLMs ("A Middle Path for On-Premises LLM Deployment", B.3).
    """

    name = "darknetz"
    paper = "Mo et al., DarkneTZ (MobiSys 2020, arXiv 2004.05703)"
    claim = "Securing the last layers defends against membership inference. The SOLID paper tries it against copying."

    def protect(self, victim: Victim, context: Context) -> Deployment:
        return Deployment(secured=victim.anatomy.layer_weights([victim.anatomy.num_layers - 1]))
