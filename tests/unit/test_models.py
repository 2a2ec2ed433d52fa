import pytest
import torch
import torchvision
from torch import nn

from decentsgd import models
from decentsgd.errors import InputError

GREY, CIFAR, IMAGENET = (1, 28, 28), (3, 32, 32), (3, 224, 224)
CLASSIFIERS = [name for name in models.NAMES if name not in models.catalog.TEXT_NAMES]


def skeleton(*arguments):
    with torch.device("meta"):
        return models.build(*arguments)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters"),
    [
        ("lenet", GREY, 10, 61_706),
        ("lenet", (1, 32, 32), 10, 61_706),
        ("mlp", GREY, 47, 666_547),
        ("res", CIFAR, 10, 545_930),
        ("VGG", CIFAR, 10, 14_728_266),
        ("vgg", CIFAR, 10, 14_728_266),
        ("wrn", CIFAR, 10, 36_489_290),
        ("resnet18", CIFAR, 10, 11_173_962),
        ("resnet18", IMAGENET, 1000, 11_689_512),
        ("resnet50", IMAGENET, 1000, 25_557_032),
        ("gpt", (64,), 256, 137_216),
        ("gpt-wide", (64,), 256, 3_307_264),
        ("gpt-124m", (1024,), 50_257, 124_439_808),
    ],
)
def test_parameter_counts(name, shape, classes, parameters):
    assert count(skeleton(name, shape, classes)) == parameters


@pytest.mark.parametrize("shape", [GREY, (3, 35, 37)])
def test_lenet_evaluates_to_the_bits_of_its_training_pass(shape):
    model, x = models.build("lenet", shape, 10), torch.randn(4, *shape)
    x[0, 0, 9, 9] = torch.nan
    expected = model(x).detach()
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0, equal_nan=True)


def test_res_is_resnet18_on_imagenet_only():
    assert count(skeleton("res", IMAGENET, 1000, "imagenet")) == 11_689_512
    assert count(skeleton("res", IMAGENET, 10, "folder")) == 545_930


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("shape", [GREY, (4, 9, 71)])
def test_models_follow_channels_size_and_classes(name, shape):
    assert skeleton(name, shape, 7)(torch.empty(2, *shape, device="meta")).shape == (2, 7)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_any_child_can_begin_a_stage(name):
    """A stage receives a leaf tensor, which autograd forbids changing in place."""
    model, x = models.build(name, (3, 8, 8), 5), torch.randn(2, 3, 8, 8)
    assert type(model) is nn.Sequential
    for child in model:
        leaf = x.detach().requires_grad_()
        before = leaf.clone()
        x = child(leaf)
        assert torch.equal(leaf, before)


@pytest.mark.parametrize(
    ("name", "features"),
    [("res", (256, 8, 8)), ("wrn", (640, 8, 8)), ("VGG", (512, 1, 1)), ("resnet18", (512, 4, 4))],
)
def test_strides_leave_the_published_feature_map(name, features):
    assert skeleton(name, CIFAR, 10)[:-1](torch.empty(2, *CIFAR, device="meta")).shape[1:] == features


@pytest.mark.parametrize("name", ["res", "wrn"])
def test_the_stride_is_on_a_3x3_convolution_and_its_shortcut(name):
    convolutions = [layer for layer in skeleton(name, CIFAR, 10).modules() if isinstance(layer, nn.Conv2d)]
    found = [layer for layer in convolutions if layer.stride == (2, 2)]
    assert [layer.kernel_size[0] for layer in found] == [3, 1, 3, 1]
    assert all(layer.in_channels == layer.out_channels for layer in found[::2])


def test_resnet18_computes_what_torchvision_does():
    theirs, ours = torchvision.models.resnet18(num_classes=6), models.build("resnet18", (3, 80, 80), 6)
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    x = torch.randn(2, 3, 80, 80)
    assert torch.equal(ours(x), theirs(x))


def test_lenet_is_lenet5_on_the_padded_image_with_xavier_weights():
    model, x = models.build("lenet", GREY, 10), torch.randn(3, *GREY)
    w = list(model.parameters())
    f = nn.functional
    h = f.max_pool2d(f.conv2d(f.pad(x, [2] * 4), w[0], w[1]).relu(), 2)
    h = f.max_pool2d(f.conv2d(h, w[2], w[3]).relu(), 2).flatten(1)
    expected = f.linear(f.linear(f.linear(h, w[4], w[5]).relu(), w[6], w[7]).relu(), w[8], w[9])
    torch.testing.assert_close(model(x), expected)
    assert w[4].std().item() == pytest.approx((2 / (400 + 120)) ** 0.5, rel=0.02)


def test_gpt_computes_what_torchs_causal_pre_norm_transformer_does():
    torch.manual_seed(0)
    model, tokens = models.build("gpt", (12,), 50), torch.randint(50, (3, 9))
    embedding, *blocks, norm, head = model
    x = embedding.tokens[tokens] + embedding.positions[:9]
    for block in blocks:
        theirs = nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True)
        order = "query_key_value", "project", "expand", "contract", "attention_norm", "perceptron_norm"
        weights = [weight for name in order for weight in getattr(block, name).parameters()]
        theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
        x = theirs(x, nn.Transformer.generate_square_subsequent_mask(9))
    assert type(model) is nn.Sequential
    torch.testing.assert_close(model(tokens), head(norm(x)))
    with pytest.raises(InputError, match="built for 12 tokens but got 13"):
        model(torch.zeros(1, 13, dtype=torch.int64))


@pytest.mark.parametrize(("name", "text"), [("mlp", True), ("lenet", True), ("gpt", False)])
def test_text_and_vectors_of_one_shape_are_told_apart(name, text):
    with pytest.raises(InputError, match="the data is text; use gpt" if text else "a model of text"):
        models.build(name, (64,), 256, text=text)


def plain():
    return nn.Linear(2, 3)


def by_name(classes, shape, width=5):
    return nn.Conv2d(shape[0], classes, width)


def torchvision_style(in_channels=3, num_classes=1000):
    return nn.Conv2d(in_channels, num_classes, 5)


def demanding(depth):
    return nn.Linear(depth, depth)


def test_a_factory_gets_the_facts_it_names():
    assert models.build(f"{__name__}:plain", GREY, 7).weight.shape == (3, 2)
    for factory in ("by_name", "torchvision_style"):
        assert models.build(f"{__name__}:{factory}", GREY, 7).weight.shape == (7, 1, 5, 5)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("alexnet", GREY, "unknown model 'alexnet'; use one of lenet"),
        ("res", (20,), r"res takes images .* shape \(20,\)"),
        (f"{__name__}:demanding", GREY, "'depth'.*may ask for shape, classes"),
        ("gpt", GREY, r"gpt is a model of text.*\(1, 28, 28\)"),
        ("mlp", (0,), "needs a positive shape"),
        ("os:getcwd", GREY, "returned str, not a torch.nn.Module"),
    ],
)
def test_bad_models_are_explained(name, shape, message):
    with pytest.raises(InputError, match=message):
        models.build(name, shape, 10)
