import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch
import warmfuse as wf

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
LAYOUTS = {
    "dense": np.s_[...],
    "offset": np.s_[1:],
    "columns": np.s_[:, 1:4],
    "stepped": np.s_[::2, 1::3],
    "backwards": np.s_[::-1, ::-2],
    "one row": np.s_[2:3],
    "0-d": np.s_[2, 3, ...],
    "empty": np.s_[:0],
}


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_goes_to_pytorch_and_back_in_place(name):
    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    ours = wf.from_dlpack(theirs)
    assert (ours.dtype, ours.tolist()) == (getattr(wf, name), theirs.tolist())
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, theirs.data_ptr(), theirs.stride())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_side_sees_the_others_writes(layout, transposed):
    whole = np.arange(35, dtype="f").reshape(5, 7)
    expected = whole.copy()
    part = whole[LAYOUTS[layout]]
    part = part.T if transposed else part
    x = wf.from_numpy(part)
    whole *= 2
    assert (x + 1).tolist() == (part + 1).tolist()
    x += 100
    expected *= 2
    expected[LAYOUTS[layout]] += 100
    np.testing.assert_equal(whole, expected)
    assert torch.from_dlpack(x).tolist() == part.tolist()


def test_an_exported_tensor_keeps_its_address():
    x = wf.arange(4.0)
    array = x.numpy()
    view = x[1:]
    x *= 2
    x[0] = 9
    x += wf.ones(4, requires_grad=True)  # It gains a history.
    array[3] = -1
    assert array.tolist() == x.tolist() == [10, 3, 5, -1]
    assert view.tolist() == [3, 5, -1]


def test_exporting_a_result_copies_nothing():
    x = wf.randn(8, 8) * 2
    before = address(x.detach().numpy())
    assert address(x.numpy()) == address(np.asarray(x)) == torch.from_dlpack(x).data_ptr() == before


COPIES = [wf.clone, wf.tensor, lambda x: x.flip(0), lambda x: wf.cat([x]), lambda x: x.repeat(1)]


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_is_parted_from_shared_memory(copy):
    array = np.ones(3, "f")
    made = copy(wf.from_numpy(array))
    array[:] = 5
    assert made.tolist() == [1, 1, 1]

    source = wf.rand(3)
    values = source.tolist()
    with wf.no_grad():
        earlier = copy(source)
        copy(source).numpy()[:] = 5
        assert source.tolist() == values
        source.numpy()[:] = 7
    assert sorted(earlier.tolist()) == sorted(values)


def test_equal_results_get_memory_of_their_own():
    a, b, zeros = wf.jit(lambda x: (x.exp(), x.exp(), wf.zeros(2, 2)))(wf.zeros(2))
    a.numpy()[0] = 5
    zeros.numpy()[0, 0] = 5
    assert (a.tolist(), b.tolist(), zeros.tolist()) == ([5, 1], [1, 1], [[5, 0], [0, 0]])


def test_a_gradient_is_parted_from_the_shared_memory_that_seeded_it():
    seed = np.ones(2, "f")
    x = wf.zeros(2, requires_grad=True)
    x.backward(wf.from_numpy(seed))
    seed[:] = 5
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("layout", ["dense", "columns"])
def test_a_write_spares_the_values_saved_for_a_backward_pass(layout):
    part = np.full((5, 7), 2, "f")[LAYOUTS[layout]]
    x, w = wf.from_numpy(part), wf.ones(part.shape, requires_grad=True)
    loss = (w * x).sum()
    x.zero_()
    loss.backward()
    assert (w.grad == 2).all()
    assert not part.any()


def test_two_tensors_in_the_same_memory_do_not_disturb_a_write():
    array = np.arange(10_000, dtype="f").reshape(100, 100)
    expected = array + array.T
    wf.from_numpy(array).add_(wf.from_numpy(array.T))
    np.testing.assert_equal(array, expected)


def test_an_optimizer_trains_pytorchs_memory():
    theirs = torch.ones(3, 2)
    ours = wf.from_dlpack(theirs.T).requires_grad_()
    optimizer = wf.optim.SGD([ours], lr=0.25)

    @wf.jit(capture="once")
    def step():
        optimizer.zero_grad()
        ours.square().sum().backward()
        optimizer.step()

    step()
    theirs *= 8
    step()
    assert theirs.tolist() == [[2, 2]] * 3


def test_read_only_memory_stays_so():
    array = np.ones(3)
    array.flags.writeable = False
    overlapping = np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8))
    for x in [wf.from_numpy(array), wf.from_dlpack(torch.ones(1).expand(3)), wf.from_numpy(overlapping)]:
        assert x.sum() == x.numel()
        with pytest.raises(wf.Error, match="read-only or overlaps"):
            x += 1
        assert not x.numpy().flags.writeable
    assert not wf.ones(1).expand(3).numpy().flags.writeable


def test_elements_at_odd_addresses_are_copied():
    array = np.zeros(13, "u1")[1:].view("f")
    array[:] = [1, 2, 3]
    x = wf.from_numpy(array)
    assert (x * 2).tolist() == [2, 4, 6]
    with pytest.raises(wf.Error):
        x.zero_()
    with pytest.raises(BufferError, match="not aligned"):
        wf.from_dlpack(array, copy=False)


def test_copies_on_request():
    array = np.ones(2)
    wf.from_dlpack(array, copy=True).zero_()
    x = wf.ones(2)
    np.from_dlpack(x, copy=True)[:] = 0
    np.array(x[:])[:] = 0
    assert array.tolist() == x.tolist() == np.asarray(x, dtype=int).tolist() == [1, 1]


def test_memory_lives_as_long_as_either_side_needs_it():
    array = np.ones(100_000, "f")
    alive = weakref.ref(array)
    w = wf.ones(100_000, requires_grad=True)
    w.grad = wf.from_numpy(array)[:]
    del array
    gc.collect()
    assert alive() is not None
    wf.optim.SGD([w]).zero_grad()  # The last use ends without the GIL.
    assert alive() is None

    exported = (wf.arange(100_000.0) + 1).numpy()
    for _ in range(3):
        wf.arange(100_000.0) * 0
    assert exported[-1] == 100_000


def test_a_capsule_says_whether_it_is_a_copy():
    backwards = wf.from_numpy(np.arange(3.0)[::-1])
    for tensor, copy, is_copied in [(wf.ones(3), None, False), (wf.ones(3), True, True), (backwards, None, True)]:
        capsule = tensor.__dlpack__(max_version=(1, 0), copy=copy)
        address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor_versioned")
        assert bool(ctypes.c_uint64.from_address(address + 24).value & 2) == is_copied
    with pytest.raises(BufferError, match="has copied"):
        wf.from_dlpack(backwards, copy=False)


def test_a_capsule_is_taken_once():
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(2))
    assert wf.from_dlpack(capsule).tolist() == [1, 1]
    with pytest.raises(BufferError, match="only once"):
        wf.from_dlpack(capsule)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wf.from_numpy(np.ones(2, "i2")), TypeError, "no dtype int16"),
        (lambda: wf.from_numpy(np.ones(2, complex)), TypeError, "no dtype complex128"),
        (lambda: wf.from_numpy(np.ones((1,) * 9)), wf.Error, "8"),
        (lambda: wf.from_dlpack([1]), TypeError, "list has no __dlpack__"),
        (lambda: wf.from_dlpack(torch.ones(2, requires_grad=True)), BufferError, "gradient"),
        (lambda: wf.from_dlpack(torch.tensor([1j]).conj().imag), BufferError, "resolve_neg"),
        (lambda: wf.ones(2, requires_grad=True).numpy(), BufferError, "detach"),
        (lambda: wf.ones(2).bfloat16().numpy(), TypeError, "bfloat16"),
        (lambda: wf.jit(lambda: wf.from_numpy(np.ones(2)), capture="once")(), wf.Error, "as an argument"),
    ],
)
def test_what_cannot_be_shared_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("keep", [None, "array", "base", "weakly", "export"])
def test_a_compiled_function_copies_an_array_only_while_something_else_can_write_it(keep):
    base = np.ones(6, np.float32)
    array = base.reshape(2, 3)
    x = wf.from_numpy(array)
    kept = {"array": lambda a=array: a, "base": lambda b=base: b, "weakly": weakref.ref(base), "export": x.numpy}.get(
        keep
    )
    del base, array

    @wf.jit
    def step():
        before = x + 1
        if kept:
            kept()[...] = 5
        after = x + 1
        x.mul_(2)
        return before, after, x + 1

    assert [t[0, 0].item() for t in step()] == ([2, 6, 11] if keep else [2, 2, 3])
    assert (step.stats().hits + step.stats().misses == 1) == (keep is None)
