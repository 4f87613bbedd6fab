"""The defenses, one file each, named after the method.

A defense is a subclass of `base.Defense`. Its fields are its settings, and its hooks say what it does to the model,
to a batch, to the loss and to the update. Training calls the hooks in the order of `catalog.DEFENSES`, and learns
all else by asking (`base.Traits`), so no code outside this package names a defense. To add one, write its file and
list it in `catalog`; the laws in the tests then cover it.

Four files hold what several defenses share: `at` has the attack inside a training step, `randomized` serves those
that bring an attack of their own, `variants` those that replace the neuron, and `companion` those that work beside
adversarial training.
"""
