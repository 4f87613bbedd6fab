"""The audit: attacking a model in many ways, keeping each sample's worst case, and checking the result.

`api` takes a model in memory and `from_disk` a run folder or a factory. Both hand a case to `audit`, which
goes through the rest in this order:

- `setup/` turns the request into a checked case, and looks at the model before any attack.
- `stored` makes sure that what the folder already holds is still about this model.
- `schedule` lists the tasks at one ε. They are the strategy in `cascade/` and the self-checks in `checks/`.
- `running/` carries out each attack that a task asks for, and keeps the worst case.
- `record` writes down what was found, and `result` saves it.

An attack only proposes inputs. The audit checks their budget and scores them on the untouched model.
"""
