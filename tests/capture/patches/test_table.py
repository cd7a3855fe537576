"""Each patch still finds its target in this PyTorch, and is put back."""

import inspect

import pytest
import torch

from shardwright.capture.patches.table import KernelOverride, Patch, patched, unpatched

CALLERS = {
    Patch.RUN_BACKWARD: (torch.autograd.backward, torch.autograd.grad),
    Patch.LINEARIZE: (torch.func.linearize,),
    Patch.VMAP: (torch._functorch.vmap.vmap_impl,),
    Patch.CALL_MODULE: (torch.nn.Module._wrapped_call_impl,),
    Patch.CONVERT_MODULE: (torch.nn.Module.to,),
    Patch.MAKE_SUBCLASS: (torch.nn.Parameter.__new__,),
    Patch.UNSCALE: (torch.amp.GradScaler._unscale_grads_,),
    Patch.UPDATE_SCALE: (torch.amp.GradScaler.update,),
    Patch.SCALER_STEP: (torch.amp.GradScaler.step,),
}
"""A private name may outlive its use, so these have to go on naming it."""


@pytest.mark.parametrize("patch", Patch, ids=lambda patch: patch.name)
def test_a_patch_finds_its_target_and_is_undone(patch):
    before = [vars(patch.owner).get(name) for name in patch.names]
    originals = [getattr(patch.owner, name) for name in patch.names]
    with patched({patch: lambda original, *args, **kwargs: original(*args, **kwargs)}):
        during = [getattr(patch.owner, name) for name in patch.names]
    assert all(map(callable, originals))
    assert all(unpatched(replacement) is not replacement for replacement in during)
    assert [vars(patch.owner).get(name) for name in patch.names] == before
    for caller in CALLERS.get(patch, ()):
        assert patch.names[0] in inspect.getsource(caller)


def test_every_private_target_has_a_known_caller():
    private = {patch for patch in Patch if patch.names[0].startswith("_") and not patch.names[0].endswith("__")}
    assert private <= CALLERS.keys()


@pytest.mark.parametrize("override", KernelOverride, ids=lambda override: override.name)
def test_an_overridden_op_is_one_that_pytorch_would_decompose_or_view(override):
    for key in override.keys:
        assert torch._C._parse_dispatch_key(key) is not None
    for op in override.ops:
        assert op.is_view or op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
