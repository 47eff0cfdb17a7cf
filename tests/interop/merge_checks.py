"""Inputs of merges, and what torch and PEFT make of them."""

import copy

import peft
import torch


def shaken(model, seed, size=0.05):
    """A later step of the same model."""
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter)
    return model


def mean_in_float64(models, weights):
    states = [model.state_dict() for model in models]
    return {
        name: sum(weight * state[name].double() for weight, state in zip(weights, states, strict=True)) / sum(weights)
        for name in states[0]
    }


def trained_adapter(model, folder, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | options))
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def assert_merged_alike(found, wanted, base):
    """The last bit of a product depends on the order in which torch's BLAS adds."""
    torch.testing.assert_close(dict(found), dict(wanted), rtol=torch.finfo(base.dtype).eps, atol=1e-7)
