"""Keras with BatchNormalization and a seeded Dropout."""

# %% setup
import torch

torch.manual_seed(0)
import keras
import numpy as np

torch.set_default_dtype(torch.float32)
keras.utils.set_random_seed(1)
y = np.random.randint(0, 4, 192)
x = (np.random.randn(192, 20, 20, 1) + 0.3 * y[:, None, None, None]).astype("float32")
L = keras.layers
inputs = h = keras.Input((20, 20, 1))
for _ in range(3):
    h = L.Activation("gelu")(L.BatchNormalization(momentum=0.5)(L.Conv2D(8, 3)(h)))
model = keras.Model(
    inputs, L.Dense(4, activation="softmax")(L.Dropout(0.3, seed=4)(L.GlobalAveragePooling2D()(h)))
)
model.compile(
    loss="sparse_categorical_crossentropy",
    optimizer=keras.optimizers.SGD(0.1),
    metrics=["accuracy"],
)

# %% train
history = model.fit(x, y, batch_size=64, epochs=2, verbose=0)

# %% check
observed = {
    "always_seed": model.layers[-2].seed_generator.state.value,
    "mean": model.layers[2].moving_variance.value,
} | history.history
