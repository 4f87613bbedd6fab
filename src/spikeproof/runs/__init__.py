"""What a run is: a recipe, the model that the recipe describes, and the folder that holds both.

Training writes a run. The audit, the diagnosis and `predict` read one, and need nothing from training.

- `recipe` has every key, and the built-in recipes are the files in `recipes/`.
- `resolve` lays defaults, recipe and flags over each other, in one ordered list, and loads the data. Its result, a
  `Request`, is what training takes. `origin` says what a run takes over from the one that it starts from.
- `assembly` builds the untrained model and its defenses from a recipe. `own_code` holds the user's own model and
  defenses, which run only when the user hands them over.
- `run` opens a run folder, and gives back its trained model and its data. `predict` classifies files with it.
"""
