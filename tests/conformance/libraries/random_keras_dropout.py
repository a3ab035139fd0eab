"""Keras 3 on the torch backend: model.fit on a convnet with one Dropout layer."""

# %% setup
import keras
import numpy as np
import torch

torch.set_default_dtype(torch.float32)
keras.utils.set_random_seed(1)
y = np.random.randint(0, 4, 160)
x = (np.random.randn(160, 28, 28, 1) + 0.3 * y[:, None, None, None]).astype("float32")
L = keras.layers
model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        L.Conv2D(16, 3, activation="relu"),
        L.Conv2D(16, 3, activation="relu"),
        L.Conv2D(16, 3, activation="relu"),
        L.MaxPooling2D(),
        L.Conv2D(16, 3, activation="relu"),
        L.GlobalAveragePooling2D(),
        L.Dropout(0.5),
        L.Dense(4, activation="softmax"),
    ]
)
model.compile(
    loss="sparse_categorical_crossentropy",
    optimizer=keras.optimizers.SGD(0.1),
    metrics=["accuracy"],
)

# %% train
history = model.fit(x, y, batch_size=64, epochs=2, validation_split=0.2, verbose=0)

# %% check
observed = dict(history.history)
