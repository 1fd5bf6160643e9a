"""The optimizer that distilling uses."""

import pytest
import torch

from weightsmith.fusion.live.soap import Soap


def orthogonal(size):
    return torch.linalg.qr(torch.randn(size, size)).Q


@pytest.mark.parametrize("shape", [(4, 4), (4, 20), (20, 4), (4, 5, 2, 2)])
def test_it_is_adam_along_the_gradients_axes(shape):
    """These gradients have fixed singular vectors, so only their singular values need Adam."""
    torch.manual_seed(0)
    weight, turned = torch.zeros(shape), torch.zeros(shape).flatten(1)
    left, right = (orthogonal(size) for size in turned.shape)
    # Of an oblong matrix, only the short side is turned.
    to_left, to_right = (x if len(x) == 4 else torch.eye(20) for x in (left, right))
    soap, adam = Soap([weight]), torch.optim.Adam([turned], 0.01, (0.9, 0.99))
    for step in range(45):
        values = torch.tensor([8.0, 4, 2, 1]) * (1 + 0.2 * torch.rand(4)) * 1e-5
        gradient = left[:, :4] * values @ right[:, :4].T
        weight.grad, turned.grad = gradient.view(shape), to_left.T @ gradient @ to_right
        soap.update(0.01)
        if step:  # the first gradient only shows the axes
            adam.step()
    expected = to_left @ turned @ to_right.T
    torch.testing.assert_close(weight.flatten(1), expected, atol=5e-3, rtol=0)


def test_rounding_errors_do_not_steer_it():
    torch.manual_seed(0)
    gradients, weights = torch.randn(3, 64, 64), [torch.zeros(64, 64), torch.zeros(64, 64)]
    soap = Soap(weights)
    for gradient in gradients:
        weights[0].grad, weights[1].grad = gradient, gradient * (1 + 1e-7 * torch.randn(64, 64))
        soap.update(1)
    assert (weights[0] - weights[1]).norm() < 0.02 * weights[0].norm()


def test_it_fits_correlated_inputs_far_sooner_than_adam():
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(0, -2, 16) @ orthogonal(16)
    wanted = torch.randn(16, 16)
    ours, theirs = torch.zeros(16, 16), torch.zeros(16, 16)
    soap, adam = Soap([ours]), torch.optim.Adam([theirs], 0.05, (0.9, 0.99))
    for _ in range(150):
        for weight in ours, theirs:
            weight.grad = (weight - wanted) @ inputs.T @ inputs
        soap.update(0.05)
        adam.step()
    assert (ours - wanted).norm() < 0.2 * (theirs - wanted).norm()


def test_other_tensors_get_plain_adam_and_those_without_a_gradient_stay():
    torch.manual_seed(0)
    ours = [torch.zeros(shape) for shape in ((5,), (), (1, 7))]
    theirs, unused = [x.clone() for x in ours], torch.ones(3, 3)
    soap, adam = Soap([*ours, unused]), torch.optim.Adam(theirs, 0.1, (0.9, 0.99))
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn_like(own)
        soap.update(0.1)
        adam.step()
    torch.testing.assert_close(ours, theirs)
    assert unused.eq(1).all()
