// Talks to the server. A refusal throws an ApiError, and a lost connection throws any other error.

const SILENCE_MS = 15_000; // A live stream sends something at least every 5 s.

export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

async function call(path, key, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" });
  if (!response.ok) throw new ApiError((await response.json()).error);
  return response;
}

export async function describeModel(key) {
  const response = await call("models", key, { signal: AbortSignal.timeout(SILENCE_MS) });
  return (await response.json()).data[0];
}

// Yields the chunks of a reply, until it ends or `stopSignal` aborts it.
export async function* replyChunks(request, key, stopSignal) {
  const silence = new AbortController();
  let timer;
  const restartTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), SILENCE_MS);
  };
  try {
    restartTimer();
    const response = await call("chat/completions", key, {
      method: "POST",
      body: JSON.stringify({ ...request, stream: true, truncation: "auto" }),
      signal: AbortSignal.any([stopSignal, silence.signal]),
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (;;) {
      restartTimer();
      const { value, done } = await reader.read();
      if (done) throw new Error("The stream ended early.");
      const events = (rest + value).split("\n\n");
      rest = events.pop();
      for (const event of events.filter((event) => event.startsWith("data: "))) {
        if (event === "data: [DONE]") return;
        const chunk = JSON.parse(event.slice("data: ".length));
        if (chunk.error) throw new ApiError(chunk.error);
        yield chunk;
      }
    }
  } finally {
    clearTimeout(timer);
  }
}
