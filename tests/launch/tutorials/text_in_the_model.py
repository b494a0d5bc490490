"""A model that takes strings, and so holds a lookup table."""

import keras
import tensorflow as tf

with open("reviews.txt", "w") as file:
    file.write("a fine film\nan awful film\nfine acting\nawful and dull\n" * 3)
lines = tf.data.TextLineDataset("reviews.txt").batch(4)
vectorize = keras.layers.TextVectorization(output_sequence_length=3)
vectorize.adapt(lines)

model = keras.Sequential(
    [
        keras.Input((), dtype="string"),
        vectorize,
        keras.layers.Embedding(16, 4),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile("rmsprop", "binary_crossentropy")
labelled = lines.map(lambda line: (line, tf.strings.regex_full_match(line, ".*fine.*")))
history = model.fit(labelled, epochs=2)
model.save("model.keras")
results = [history.history["loss"], model.predict(tf.constant(["fine", "dull film"]))]
