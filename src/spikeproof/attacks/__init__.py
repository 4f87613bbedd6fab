"""What an attacker may do, and one file for each attack.

An attack is a function `attack(target, x, y, threat)` that proposes inputs. Its keyword-only arguments are its
settings. To add one, write its file and list it in `catalog`; the laws in the tests then cover it.

- `threat` holds the norm, the budget and the range, `shifts` the arithmetic of moving events in time, and
  `sparse` that of l0.
- `target` is all that an attack sees of a model, and `trace` counts its passes. `choice` and `estimate` are
  targets that get their gradient in another way.
- `spec` joins an attack to its settings and to a `route`, which says how gradients pass through the model.
- `race`, `breed`, `recode`, `solve` and `exhaust` are the audit's own searches, and are in no catalog. `moves` gives
  them the steps that suit a threat. `interior` reads what `taps` shows of a model, and `interior_target` uses it.
- `best`, `boundary`, `climb`, `dlr`, `losses` and `windows` hold what several attacks share.
"""
