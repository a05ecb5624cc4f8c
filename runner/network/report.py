"""What a test of the network found."""

from dataclasses import dataclass, field, replace

from ..agent.model.spec import RunSpec
from ..agent.model.tunnel_plan import TunnelPlan
from ..agent.network.facts import NetworkFacts
from ..errors import RankdeckError
from ..findings import Finding
from ..nodes.snapshot import Down
from ..runs.spec import with_routes
from .links import LinkSurvey, PairLink


@dataclass(frozen=True)
class NetworkReport:
    """The result of testing the links.

    `routes` has an address and an interface for every node. For a node whose links fail, they are a guess.

    `media` says what kind of link each is, as in `cable, 1 Gbit/s`. `survey` is None where nothing was dialled.
    `inside` says that the nodes have containers, and that the links work from within all of them.
    With a `tunnel`, the routes and links are those through it, and it has no keys yet.
    """

    routes: dict[str, tuple[str, str]]
    links: list[PairLink]
    findings: list[Finding]
    media: dict[str, str] = field(default_factory=dict)
    survey: LinkSurvey | None = None
    inside: bool = False
    tunnel: TunnelPlan | None = None

    def apply_to(self, spec: RunSpec) -> RunSpec:
        """`spec` with the addresses, interfaces and tunnel that were chosen."""
        return replace(with_routes(spec, self.routes), tunnel=self.tunnel)

    @property
    def facts(self) -> dict[str, NetworkFacts]:
        """What each node said of its network, without its listening ports."""
        return {node: host.facts for node, host in self.survey.hosts.items()} if self.survey else {}


def lost(node: str, error: RankdeckError | Down) -> Finding:
    return Finding(
        "node-unreachable", "error", node, f"The links of {node} could not be tested.", error.message, error.fix
    )
