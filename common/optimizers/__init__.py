"""The optimizers. Each is one rule: the state that it keeps, and its reference update."""

from sameloss.common.optimizers.adam import Adam, AdamW
from sameloss.common.optimizers.lamb import Lamb
from sameloss.common.optimizers.muon import Muon
from sameloss.common.optimizers.rule import Rule
from sameloss.common.optimizers.sgd import Sgd

RULES: dict[str, type[Rule]] = {
    "sgd": Sgd,
    "adam": Adam,
    "adamw": AdamW,
    "lamb": Lamb,
    "muon": Muon,
}
