"""TensorFlow 1 code with a file pipeline, towers, a monitored session and a restored checkpoint."""

from pathlib import Path

import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
Path("numbers.txt").write_text("1\n2\n3\n4\n")
rows = tf.data.TextLineDataset("numbers.txt").map(tf.string_to_number).batch(2)
iterator = tf.data.make_initializable_iterator(rows)
batch = iterator.get_next()
weight = tf.get_variable("weight", initializer=0.0)
losses = []
for i in range(2):
    with tf.device(f"/cpu:{i}"):
        losses.append((weight - batch[i]) ** 2)
step = tf.train.get_or_create_global_step()
train = tf.train.GradientDescentOptimizer(0.125).minimize(tf.add_n(losses), step)
saver = tf.train.Saver()
scaffold = tf.train.Scaffold(local_init_op=iterator.initializer)
with tf.train.MonitoredTrainingSession(checkpoint_dir="model", scaffold=scaffold) as monitored:
    while not monitored.should_stop():
        monitored.run(train)

session = tf.InteractiveSession()
saver.restore(session, tf.train.latest_checkpoint("model"))
checkpoint = tf.train.Checkpoint(weight=weight)
assert Path(checkpoint.write("object") + ".index").exists()
print(weight.eval(), session.run({"step": step}))
