"""The audit's strategy: which attack runs on which samples, with which gradient.

In the cascade each attack gets only the samples that survived those before it. `state` owns all that is
known at one ε. `levels` lists the search's stages with their three budgets, and `stages` runs them. `tuning`
finds the gradient that works best on the model, `draws` the number of draws that a randomized model calls for,
and `probes` the number of samples that a probe takes. `certificates` takes out the samples that no attack can
break, and `listing` settles those that have few allowed inputs.
"""
