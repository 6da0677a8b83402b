"""The toolkit with no trainer: a small network learns a sine wave, with masks as ordinary values."""

import numpy as np

import gpudrop as gd

generator = gd.Generator(7)
inputs = np.linspace(-3, 3, 64)[:, None]
x, wanted = gd.tensor(inputs, dtype="float32"), gd.tensor(np.sin(inputs), dtype="float32")
w1, w2 = gd.he((1, 32), generator), gd.xavier((32, 1), generator)
b1 = gd.tensor(np.zeros(32), dtype="float32", requires_grad=True)
parameters = {"w1": w1, "b1": b1, "w2": w2}
optimizer = gd.SGD(parameters, momentum=0.9)

print("a mask is a tensor:", gd.dropout_mask(4, 0.5, gd.Generator(42)))

for step in range(1, 201):
    with gd.Tape() as tape:
        hidden = gd.tanh(x @ w1 + b1)
        hidden = hidden * gd.dropout_mask(hidden.shape, 0.02, generator)
        loss = gd.mse(hidden @ w2, wanted)
    tape.backward(loss)
    gd.clip_grad_norm(parameters, 1.0)
    optimizer.lr = gd.cosine_schedule(step, warmup=10, total=200, peak=0.05)
    optimizer.step()
    optimizer.zero_grad()
    if step in (1, 200):
        print(f"step {step}: loss {loss:.3f}")
