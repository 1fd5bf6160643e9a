import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

import weightsmith as ws
from weightsmith.data import transforms
from weightsmith.data.collation import batch_size_of, concatenate, pad, stack, to_device

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    values: object


def test_stacking_is_as_torch_does_it():
    samples = [
        {"a": Pair(torch.ones(2) * n, n), "b": [np.arange(3) + n, {"c": n % 2 == 0}], "d": f"{n}"}
        for n in range(3)
    ]
    ours, theirs = stack(samples), torch.utils.data.default_collate(samples)
    assert ours.pop("d") == theirs.pop("d")
    assert isinstance(ours["a"], Pair)
    torch.testing.assert_close(ours, theirs)


@given(st.lists(st.lists(st.integers(1, 9), max_size=5), min_size=1, max_size=4).filter(any))
def test_padding_is_as_pad_sequence_does_it(rows):
    batch = pad([Sample("s", {"ids": row, "labels": row, "mask": row}) for row in rows], {"ids": 7})
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    for key, value in {"ids": 7, "labels": -100, "mask": 0}.items():
        expected = torch.nn.utils.rnn.pad_sequence(tensors, True, value)
        torch.testing.assert_close(batch.values[key], expected)
    assert batch_size_of(batch) == len(batch.name) == len(rows)


def test_several_axes_are_padded_and_small_batches_concatenated():
    assert pad([torch.ones(1, 2), torch.ones(2, 1)]).tolist() == [
        [[1, 1], [0, 0]],
        [[1, 0], [1, 0]],
    ]
    batch = concatenate([(torch.zeros(2, 3), [1, 2]), (torch.ones(1, 3), [3])])
    assert (batch[0].shape, batch[1].tolist(), batch_size_of(batch)) == ((3, 3), [1, 2, 3], 3)


def test_sizes_and_moves_of_any_nesting():
    batch = {
        "scale": torch.tensor(1),
        "names": ["a", "b"],
        "deep": [Sample("x", Pair(0, torch.ones(2, 5)))],
    }
    assert [batch_size_of(x) for x in (batch, {"names": ["a"] * 3}, object())] == [2, 3, None]
    assert to_device(batch, torch.device("meta"))["deep"][0].values.right.is_meta


def test_samples_that_do_not_fit_are_named():
    with pytest.raises(ws.InputError, match="under `x` do not fit"):
        stack([{"x": torch.ones(1)}, {"x": torch.ones(2)}])
    with pytest.raises(ws.InputError, match=r"fields \['x'\], and another \['y'\]"):
        pad([{"x": 1}, {"y": 1}])


IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8))


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ({"type": "resize", "size": 6}, IMAGE.resize((8, 6), Image.BILINEAR)),
        ({"type": "Resize", "size": [24, 20]}, IMAGE.resize((20, 24), Image.BILINEAR)),
        ({"type": "center_crop", "size": [4, 8]}, IMAGE.crop((4, 4, 12, 8))),
        ({"type": "random_horizontal_flip", "p": 1}, IMAGE.transpose(Image.FLIP_LEFT_RIGHT)),
        ({"type": "random_vertical_flip", "p": 1}, IMAGE.transpose(Image.FLIP_TOP_BOTTOM)),
        ({"type": "random_vertical_flip", "p": 0}, IMAGE),
        ({"type": "random_rotation", "degrees": [90, 90]}, IMAGE.rotate(90)),
        ({"type": "grayscale", "num_output_channels": 3}, IMAGE.convert("L")),
        (
            {
                "type": "random_resized_crop",
                "size": [12, 16],
                "scale": [1, 1],
                "ratio": [4 / 3, 4 / 3],
            },
            IMAGE,
        ),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_image_transforms_agree_with_pillow(block, expected):
    result = ws.build("transforms", block)(transforms.to_tensor(IMAGE))
    torch.testing.assert_close(result, transforms.to_tensor(expected), atol=1.5 / 255, rtol=0)


@pytest.mark.parametrize(
    ("key", "enhancer"),
    [("brightness", "Brightness"), ("contrast", "Contrast"), ("saturation", "Color")],
)
def test_colour_jitter_agrees_with_pillow(key, enhancer, monkeypatch):
    monkeypatch.setattr(transforms, "_uniform", lambda low, high: high)
    result = transforms.color_jitter(transforms.to_tensor(IMAGE), **{key: 0.4})
    expected = getattr(ImageEnhance, enhancer)(IMAGE).enhance(1.4)
    torch.testing.assert_close(result, transforms.to_tensor(expected), atol=2 / 255, rtol=0)


def test_random_crops_reach_every_place_and_normalising_is_by_channel():
    torch.manual_seed(0)
    image = torch.arange(1.0, 5).view(1, 2, 2)
    assert {float(transforms.random_crop(image, 1, padding=1)) for _ in range(200)} == {
        0,
        1,
        2,
        3,
        4,
    }
    assert transforms.normalize(torch.ones(2, 1, 2), [1, 0], 0.5).tolist() == [[[0, 0]], [[2, 2]]]


def test_an_image_of_16_bits_is_scaled_and_not_clipped():
    image = Image.fromarray(np.full((2, 3), 51 * 257, np.uint16))
    torch.testing.assert_close(transforms.to_tensor(image), torch.full((3, 2, 3), 0.2))


def test_padding_keeps_fractions_beside_a_longer_row_of_whole_numbers():
    assert pad([[1, 2], [0.5], []]).tolist() == [[1, 2], [0.5, 0], [0, 0]]
