"""The audit's strategy: which attack runs on which samples, with which gradient.

In the cascade each attack gets only the samples that survived those before it. `state` owns all that is
known at one ε. `levels` lists the stages of quick, standard and thorough. `tuning` finds the gradient that
works best on the model, and `draws` the number of draws that a randomized model calls for. `certificates`
takes out the samples that no attack can break.
"""
