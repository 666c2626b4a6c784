// The reference page: Swagger UI on the OpenAPI document, with examples that run as they stand.

import { storedKey } from "./key.js";

const JSON_TYPE = "application/json";
const SESSION_PATH = "/v1/sessions/{id}";
const spec = await loadDocument();
const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => ({ path, method: method.toUpperCase(), ...operation })),
);
const byName = (name) => operations.find((operation) => operation.operationId === name);
const exampleBody = (operation) => operation.requestBody?.content[JSON_TYPE].example;
const examplePath = ({ path, parameters }) =>
  path.replace(/{(\w+)}/g, (_, name) => parameters.find((parameter) => parameter.name === name).example);
const sessionPath = examplePath(byName("describe_session"));
const sessionId = sessionPath.split("/").at(-1);

async function loadDocument() {
  const status = document.querySelector(".problem");
  for (;;) {
    const loaded = await fetch("openapi.json").then(
      (reply) => reply.ok && reply.json(),
      () => null,
    );
    status.textContent = loaded ? "" : "The server does not answer. Trying again.";
    if (loaded) return loaded;
    await new Promise((resolve) => setTimeout(resolve, 2000));
  }
}

/** Swagger UI expands every schema, which for the hundreds of kinds of node would block the tab for seconds. */
function simplify({ components: { schemas } }) {
  const description = "A name, and an expr, or an op with its inputs and attributes. GET /v1/ops lists the ops.";
  schemas.Node = { type: "object", description, example: { name: "y", expr: "sum(x^2)" } };
  schemas.Tensor = { description: "A number, nested lists, or {dtype, shape, data}", example: [1, 2] };
  for (const { requestBody, responses, parameters } of operations) {
    // Swagger UI would send each default, and some options are refused unless the body is a file.
    for (const { schema } of parameters) delete schema.default;
    for (const part of [requestBody, ...Object.values(responses)]) delete part?.content?.["application/msgpack"];
  }
}

/** Send a request. If it fails on the example session, first run the examples that it requires, and send it again. */
async function fetchWithSetUp(url, request) {
  const reply = await fetch(url, request);
  const { pathname } = new URL(url, location);
  const tried = operations.find(
    (operation) =>
      operation.method === request.method &&
      operation.path.startsWith(SESSION_PATH) &&
      pathname.endsWith(examplePath(operation)),
  );
  if (!tried || ![404, 422].includes(reply.status)) return reply;
  const headers = request.headers.Authorization ? { Authorization: request.headers.Authorization } : {};
  const send = (method, path, body) => fetch(`.${path}`, { method, headers, body: JSON.stringify(body) });
  await send("POST", "/v1/sessions", { ...exampleBody(byName("create_session")), id: sessionId });
  for (const operation of (tried["x-example-requires"] ?? []).map(byName)) {
    const wait = operation.parameters.some(({ name }) => name === "wait") ? "?wait=60" : "";
    await send(operation.method, examplePath(operation) + wait, exampleBody(operation));
  }
  return fetch(url, request);
}

simplify(spec);
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];
spec.info.description =
  `Open a route and choose Execute. The examples use a session \`${sessionId}\`, which this page opens when it is ` +
  "first needed, and which is deleted after an hour without use. If the server has keys, give one under Authorize. " +
  "The whole document is at [openapi.json](openapi.json).";
const ui = SwaggerUIBundle({
  spec,
  dom_id: "#api",
  validatorUrl: null,
  defaultModelsExpandDepth: -1,
  tryItOutEnabled: true,
  syntaxHighlight: false,
  deepLinking: true,
  requestInterceptor: (request) => Object.assign(request, { userFetch: fetchWithSetUp }),
  onComplete: () => storedKey() && ui.preauthorizeApiKey("key", storedKey()),
});
