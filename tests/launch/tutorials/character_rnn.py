"""A character RNN of stock layers: trained by `fit`, then sampled by a tf.function."""

import keras
import tensorflow as tf

text = "to be, or not to be, that is the question. " * 6
ids_from_chars = keras.layers.StringLookup(vocabulary=sorted(set(text)))
vocabulary = ids_from_chars.get_vocabulary()
chars_from_ids = keras.layers.StringLookup(vocabulary=vocabulary, invert=True)
ids = ids_from_chars(tf.strings.unicode_split(text, "UTF-8"))
sequences = tf.data.Dataset.from_tensor_slices(ids).batch(11, drop_remainder=True)
dataset = sequences.map(lambda s: (s[:-1], s[1:])).shuffle(100).batch(4, drop_remainder=True)


def build(recurrent, batch_size=None):
    inputs = keras.Input((None,), batch_size=batch_size, dtype="int64")
    embed = keras.layers.Embedding(len(vocabulary), 8)
    layers = [inputs, embed, recurrent, keras.layers.Dense(len(vocabulary))]
    model = keras.Sequential(layers, name="stateful" if batch_size else "stateless")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


model = build(keras.layers.GRU(16, return_sequences=True))
stateful = build(keras.layers.LSTM(16, return_sequences=True, stateful=True), batch_size=4)
results = [each.fit(dataset, epochs=2).history["loss"] for each in (model, stateful)]


@tf.function
def next_char(prompt):
    logits = model(ids_from_chars(tf.strings.unicode_split(prompt, "UTF-8"))[None])[0, -1]
    return chars_from_ids(tf.argmax(logits))


prompt = tf.constant("to be")
for _ in range(3):
    prompt = tf.strings.join([prompt, next_char(prompt)])
results.append(list(prompt.numpy()))
