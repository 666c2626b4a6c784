// Fits a decay from Node 18 or later, with no packages: `node fit.mjs [URL]`.

const server = process.argv[2] ?? "http://localhost:8000";
const key = process.env.GRADWIRE_API_KEY;

async function call(method, path, body, type = "application/json") {
  const reply = await fetch(`${server}/v1${path}`, {
    method,
    headers: { "Content-Type": type, ...(key && { Authorization: `Bearer ${key}` }) },
    body: typeof body === "object" ? JSON.stringify(body) : body,
  });
  if (!reply.ok) throw new Error((await reply.json()).detail);
  return reply.status === 204 ? null : reply.json();
}

const { id } = await call("POST", "/sessions", {
  nodes: [
    { name: "x", op: "input", shape: ["rows"] },
    { name: "y", op: "input", shape: ["rows"] },
    { name: "a", op: "parameter", value: 1 },
    { name: "b", op: "parameter", value: 1 },
    { name: "r", expr: "a * exp(-b * x) - y" },
    { name: "loss", expr: "sum(r^2)" },
  ],
});
const session = `/sessions/${id}`;
try {
  await call("PATCH", `${session}/tensors`, "x,y\n0,5.1\n1,2.9\n2,1.9\n3,1.1\n4,0.7\n", "text/csv");
  const { gradients } = await call("POST", `${session}/backward`, { of: "loss" });
  console.log(`slope by a at the start: ${gradients.a.toFixed(3)}`);

  let job = await call("POST", `${session}/jobs?wait=30`, { kind: "least_squares", residuals: "r" });
  while (job.status === "running") job = await call("GET", `${session}/jobs/${job.id}?wait=30`);
  if (job.error) throw new Error(job.error.detail);
  for (const [name, value] of Object.entries(job.result.parameters)) {
    console.log(`${name} = ${value.toFixed(3)} ± ${job.result.standard_errors[name].toFixed(3)}`);
  }
} finally {
  await call("DELETE", session);
}
