"""What must hold for a network from any library. Each library's test file lists its cases."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from spikeproof.adapters.foreign.loading import load_model
from spikeproof.nn.gradients import GradientRun
from tests.adapters.kit import (
    STEPS,
    Unrolled,
    WithOurNeurons,
    adapted,
    assert_copied,
    assert_same_gradient,
    counts,
    gradient_of,
    images,
    through,
)

X = images(20, seed=3)
BY_STEP, WHOLE = {"loop": "audit", "steps": STEPS}, {"layout": "TN", "steps": STEPS}


@dataclass
class Case:
    build: Callable
    options: dict = field(default_factory=dict)
    detach_reset: bool = False
    rate_rules: tuple = ()

    def adapted(self, model=None):
        return adapted(model or self.build(), **self.options)

    def used(self):
        """A model that has just been called on a batch of seven, and not reset."""
        model = self.build()
        model(X[:7].repeat(STEPS, 1, 1, 1, 1) if "layout" in self.options else X[:7])
        return model


def live_tensors():
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


class Laws:
    def test_the_gradient_is_that_of_the_unrolled_network(self, case):
        expected = gradient_of(Unrolled(detach_reset=case.detach_reset), X)
        with case.adapted() as adapter:
            logits, gradient = through(adapter, X, "arctan:3")
            assert counts(adapter) == (2, 2, 0) and not adapter.carried
        torch.testing.assert_close(logits, expected[0])
        assert_same_gradient(gradient, expected[1])

    def test_each_swap_keeps_the_logits_and_gives_a_gradient_of_its_own(self, case):
        with case.adapted() as adapter:
            with torch.no_grad():
                deployed = adapter.forward(X)
            rules = [
                None,
                "triangle",
                "sigmoid:2",
                "sigmoid:9",
                "rectangle",
                "pdsg",
                "assg",
                *case.rate_rules,
            ]
            passes = [through(adapter, X, rule) for rule in rules]
            assert torch.equal(through(adapter, X, "assg", straight=True)[1], passes[6][1])
        assert all(torch.equal(logits, deployed) and gradient.any() for logits, gradient in passes)
        assert len({gradient.numpy().tobytes() for _, gradient in passes}) == len(rules)

    def test_adaptive_and_rate_rules_agree_with_our_own_neurons(self, case):
        with case.adapted() as theirs, adapted(WithOurNeurons(detach_reset=case.detach_reset)) as ours:
            assert counts(ours) == (2, 2, 0)
            for rule in ("assg", "pdsg", *case.rate_rules):
                assert_same_gradient(through(theirs, X, rule)[1], through(ours, X, rule)[1])
            for rule in {"bptr", "rga", "hart"} - set(case.rate_rules):
                with pytest.raises(ValueError, match="Use a surrogate, pdsg or assg"):
                    through(theirs, X, rule)

    def test_the_faster_copy_has_the_logits_and_gradients_of_the_model(self, case):
        with case.adapted() as adapter:
            assert_copied(adapter, X)

    def test_no_call_depends_on_the_one_before(self, case):
        with case.adapted(case.used()) as adapter, torch.no_grad():
            whole = adapter.forward(X)
            torch.testing.assert_close(torch.cat([adapter.forward(x) for x in X.split([8, 8, 3, 1])]), whole)
            adapter.forward(X.flip(0))
            assert torch.equal(adapter.forward(X), whole)
        torch.testing.assert_close(whole, Unrolled()(X))

    def test_fifty_steps_need_no_old_graph_and_leave_no_tensor_behind(self, case):
        run = GradientRun("assg")
        with case.adapted() as adapter:
            through(adapter, X[:2], run)
            before = live_tensors()
            for _ in range(50):
                through(adapter, X[:2], run)
            assert live_tensors() <= before

    def test_the_model_is_as_it_was_even_after_an_exception(self, case):
        model = case.used().train()
        before = [(dict(vars(part)), dict(part._modules)) for part in model.modules()]
        with pytest.raises(RuntimeError, match="channels"), case.adapted(model) as adapter:
            through(adapter, X, "assg")
            through(adapter, X.repeat(1, 2, 1, 1), "assg")
        for part, (attributes, children) in zip(model.modules(), before, strict=True):
            assert vars(part).keys() == attributes.keys() and part._modules == children
            assert all(vars(part)[name] is value for name, value in attributes.items())

    def test_a_second_model_keeps_its_state(self, case):
        x = X[:7].repeat(STEPS, 1, 1, 1, 1) if "layout" in case.options else X[:7]
        expected, other = case.used()(x), case.used()
        with case.adapted() as adapter:
            through(adapter, X, "assg")
        torch.testing.assert_close(other(x), expected)

    def test_weights_saved_after_a_pass_load_and_run_another_batch_size(self, case, tmp_path, monkeypatch):
        torch.save({"net": case.used().state_dict()}, tmp_path / "weights.pt")
        monkeypatch.setattr(f"{__name__}.build", case.build, raising=False)
        with case.adapted(load_model(f"{__name__}:build", tmp_path / "weights.pt").model) as adapter:
            torch.testing.assert_close(through(adapter, X[:4])[0], Unrolled()(X[:4]))
