"""A convnet on NumPy arrays, with the usual callbacks. The last batch has a single row."""

import keras
import numpy as np
from keras import layers

x = np.random.rand(121, 8, 8, 1).astype("float32")
y = (x.mean(axis=(1, 2, 3)) > 0.5).astype("int64")

model = keras.Sequential(
    [
        keras.Input(shape=(8, 8, 1)),
        layers.Conv2D(4, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dropout(0.5),
        layers.Dense(2, activation="softmax"),
    ]
)
model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    keras.callbacks.TensorBoard("logs", histogram_freq=1),
    keras.callbacks.CSVLogger("log.csv"),
    keras.callbacks.BackupAndRestore("backup"),
]
history = model.fit(
    x[:91], y[:91], batch_size=15, epochs=2, validation_data=(x[91:], y[91:]), callbacks=callbacks
)
model.save("model.keras")
model.export("exported", verbose=False)
restored = keras.models.load_model("model.keras")
results = [
    history.history["loss"],
    history.history["val_loss"],
    restored.evaluate(x, y),
    restored.predict(x[:33]),
    model.predict_on_batch(x[:5]),
    model.train_on_batch(x[:7], y[:7]),
    model(x[:3]),
]
