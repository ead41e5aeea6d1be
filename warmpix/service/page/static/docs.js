// Swagger UI, on a description that is fetched here because it needs the key.

import { byId, element } from "./dom.js";
import { currentKey, requestJson } from "./request.js";

try {
  const description = await requestJson("openapi.json");
  const url = new URL(".", location).href.slice(0, -1); // a proxy may hide its prefix from the service
  const reference = SwaggerUIBundle({
    domNode: byId("reference"),
    spec: { ...description, servers: [{ url }] },
    deepLinking: true,
    validatorUrl: null,
    onComplete: () => currentKey() && reference.preauthorizeApiKey("key", currentKey()),
  });
} catch (error) {
  byId("reference").append(element("p", { className: "error", role: "alert" }, error.message));
}
