"""A first LSTM: describe the problem, let rnnl pick a kernel and layouts, fill the arguments, and run."""

import numpy as np

import rnnl

T, N, C, H = 50, 8, 80, 256  # steps, batch, input channels, hidden channels

rng = np.random.default_rng(0)
x = rng.normal(size=(T, N, C))
w = rng.normal(scale=C**-0.5, size=(1, 1, C, 4, H))  # layers, directions, inputs, gates, outputs
u = rng.normal(scale=H**-0.5, size=(1, 1, H, 4, H))

engine = rnnl.Engine("cpu")
stream = rnnl.Stream(engine)

desc = rnnl.lstm_forward_desc(
    "forward_inference",
    "left2right",
    src_layer=rnnl.MemoryDesc((T, N, C), "f32", "tnc"),
    weights_layer=rnnl.MemoryDesc((1, 1, C, 4, H), "f32", "any"),  # "any" leaves the layout to the kernel
    weights_iter=rnnl.MemoryDesc((1, 1, H, 4, H), "f32", "any"),
    dst_layer=rnnl.MemoryDesc((T, N, H), "f32", "tnc"),
)
pd = rnnl.PrimitiveDesc(desc, engine)

args = {name: rnnl.Memory(pd.arg_desc(name), engine) for name in pd.args}
rnnl.reorder(x, args["src_layer"])
rnnl.reorder(w, args["weights_layer"])  # packed once, for any number of runs
rnnl.reorder(u, args["weights_iter"])

rnnl.Primitive(pd).execute(stream, args)
stream.wait()
y = args["dst_layer"].numpy()

print(f"shape: {y.shape}")
print(f"rms: {np.sqrt(np.mean(y**2)):.5f}")
print(f"impl_info: {pd.impl_info}")
