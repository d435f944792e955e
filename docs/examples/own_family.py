"""A family and a formula term of your own. Import this file, or give it to a command as --plugin."""

import math

import dropout_decay as dd


@dd.register_family
class Cosine(dd.Family):
    name = "cosine"

    highest: float = 0.7  # a field is an option in a study's [search.options]

    def ranges(self, stages):
        return {"first": dd.Range(0, self.highest), "last": dd.Range(0, self.highest)}

    def rates(self, values, stages):
        shares = [(1 + math.cos(math.pi * index / max(1, len(stages) - 1))) / 2 for index in range(len(stages))]
        return [share * values["first"] + (1 - share) * values["last"] for share in shares]


dd.register_term("first_stage", lambda stage: stage.number == 1, "[first stage]")
