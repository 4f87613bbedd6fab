"""Data sets, from a name, a path or Python objects to the batches that a model takes.

`sources.load` is the way in. It hands its source to one of the `readers`, or to `named` for a set that is known by
name. A reader returns a `Collection` of labelled samples, which `collection.assemble` splits and checks, and which
then is a `Dataset`. The rest of spikeproof sees only that class and the `DataOptions` that shaped it.

    arrays, classes     what an array's values mean, and which output of a model a label stands for
    events              recordings, and how they become frames
    sampling, augment   seeded choices of samples, and their random changes in training
    unlabelled          single files as inputs for `predict`
    formats/            one file's bytes to arrays or events
    folders/            a tree of file names to splits and classes
    storage/            the cache, and the processes that decode into it
    simulation/         recordings that no camera made, which `simulated_recordings` writes out
    preview/            what `spikeproof data` prints and draws
"""
