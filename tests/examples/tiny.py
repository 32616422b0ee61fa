"""Small random models and data, for the recipes and for a machine that can't download any.

The libraries are imported late, since the docs' other examples must run without them.
"""

import copy
from types import SimpleNamespace

import torch
from torch import nn


def save_backbone(folder):
    import timm

    timm.models.save_for_hf(timm.create_model("resnet18"), folder, safe_serialization=True)
    return f"local-dir:{folder}"


def save_classifier(folder):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    ResNetForImageClassification(config).save_pretrained(folder)
    return folder


def save_llm(folder):
    """With a tokenizer that has a token for each byte."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(alphabet), num_hidden_layers=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def images():
    return torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def labelled_images():
    return [{"pixel_values": each, "labels": index % 2} for index, each in enumerate(images())]


def token_batches():
    return torch.randint(256, (3, 2, 8), generator=torch.Generator().manual_seed(1))


def training_args():
    """One step of plain SGD, at two samples a rank."""
    from transformers import TrainingArguments

    step = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    # Or Trainer would multiply a classifier's mean loss by the number of ranks.
    step["average_tokens_across_devices"] = False
    return TrainingArguments("run", use_cpu=True, per_device_train_batch_size=2, **step)


class Conv(nn.Module):
    """As in YOLO's code, the layers share one activation, and can drop a norm that was folded."""

    shared = nn.SiLU()

    def __init__(self, inputs, outputs, activates=True):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.act = self.shared if activates else nn.Identity()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def folded_forward(self, x):
        return self.act(self.conv(x))

    def fold(self):
        self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.bn)
        del self.bn
        self.forward = self.folded_forward


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.last = Conv(3, 8), Conv(8, 8), Conv(8, 8, activates=False)
        for layer in self.modules():
            if type(layer) is nn.BatchNorm2d:
                layer.momentum = 0.03

    def forward(self, x):
        x = self.stem(x)
        return x + self.last(self.inner(x))


class DetectionTrainer:
    """The two methods of Ultralytics' trainer that the recipe overrides, and the average's place.

    Ultralytics itself is no dependency of the tests: it goes online when it is imported.
    """

    def __init__(self):
        self.model = self.get_model(verbose=False)
        self.ema = SimpleNamespace(ema=copy.deepcopy(self.model).eval())

    def get_model(self, verbose):
        return Detector()

    def save_model(self):
        torch.save(copy.deepcopy(self.ema.ema).half(), "last.pt")
        return True
