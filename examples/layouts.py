"""Layout negotiation, as a framework would do it.

The framework keeps its own layouts and its own allocator. It asks what the kernel wants, reorders only what
differs, and does so once. Batch-major data is used where it lies.
"""

import numpy as np

import rnnl

T, N, C, H = 20, 4, 48, 64

engine = rnnl.Engine("cpu")
stream = rnnl.Stream(engine)
rng = np.random.default_rng(0)

# What the framework holds: batch-major data, and (gate, out, in) weights.
x = rng.standard_normal((N, T, C), np.float32)
y = np.empty((N, T, H), np.float32)
w = rng.standard_normal((1, 1, 3, H, C), np.float32) / C**0.5
u = rng.standard_normal((1, 1, 3, H, H), np.float32) / H**0.5

# Dims, and the axes of arrays, are always in logical order. The tag alone says how the bytes lie.
views = {
    "src_layer": (x.transpose(1, 0, 2), "ntc"),
    "weights_layer": (w.transpose(0, 1, 4, 2, 3), "ldgoi"),
    "weights_iter": (u.transpose(0, 1, 4, 2, 3), "ldgoi"),
    "dst_layer": (y.transpose(1, 0, 2), "ntc"),
}
own = {name: rnnl.Memory(rnnl.MemoryDesc(view.shape, "f32", tag), engine, view) for name, (view, tag) in views.items()}

desc = rnnl.gru_forward_desc(
    "forward_inference",
    "left2right",
    src_layer=own["src_layer"].desc,
    weights_layer=rnnl.MemoryDesc(own["weights_layer"].desc.dims, "f32", "any"),
    weights_iter=rnnl.MemoryDesc(own["weights_iter"].desc.dims, "f32", "any"),
    dst_layer=own["dst_layer"].desc,
)
attr = rnnl.PrimitiveAttr()
attr.set_scratchpad_mode("user")
pd = rnnl.PrimitiveDesc(desc, engine, attr)

args: dict[str, object] = {}
for name, memory in own.items():
    have, want = memory.desc, pd.arg_desc(name)
    if have != want:
        args[name] = rnnl.reorder(memory, rnnl.Memory(want, engine))
        print(f"{name}: reordered once, to {want}")
    else:
        args[name] = memory
        print(f"{name}: used in place")

# A scratchpad holds nothing between calls, so layers that run one after another can share one.
scratchpad = np.empty(pd.arg_desc("scratchpad").size, np.uint8)
args["scratchpad"] = scratchpad
print(f"scratchpad: {scratchpad.size} bytes of ours, {pd.query('memory_consumption')} of the library's")

rnnl.Primitive(pd).execute(stream, args)
stream.wait()

# Layouts change the speed and not the answer, so the framework's own weights give the same one.
negotiated = y.copy()
plain = rnnl.gru_forward_desc("forward_inference", "left2right", flags=None, **{name: own[name].desc for name in own})
rnnl.Primitive(rnnl.PrimitiveDesc(plain, engine)).execute(stream, own)
stream.wait()
print(f"difference: {np.abs(y - negotiated).max():.1e} from a run on the plain weights")
