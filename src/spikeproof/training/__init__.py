"""Training a run: from a resolved recipe to the weights and metrics in its folder.

`api.train_request` shows the whole course, and the other files follow its order.

1. `initial_model` builds the model, with the weights of `init`. `own_model` drives and tries one that is the user's.
2. `folder` decides whether the output folder is new, holds this very run, or must be left alone.
3. `loop` runs the epochs. Every random choice is a function of the seed and the step, so a run resumes bit for bit.
4. `update` takes one batch through the defenses' hooks and the `optimizers`, such as `muon`. On a GPU, `captured`
   replays that.
5. After each epoch, `validation` measures the model and `checkpoint` stores it.

Nothing here names a defense: each one is asked through `defenses.base.Defense`.
"""
