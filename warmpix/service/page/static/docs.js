// Swagger UI, on a description that is fetched here because it needs the key.

import { byId, element } from "./dom.js";
import { size } from "./format.js";
import { currentKey, requestJson } from "./request.js";

const FORM = "multipart/form-data";
const LONGEST_TEXT = 256 * 1024; // highlighting more holds the tab up

// Puts a form first where it is the way to send a file, and leaves its fields empty.
function prepareForm({ requestBody, parameters }) {
  const form = requestBody?.content[FORM];
  if (!form) return;
  const fields = form.schema.properties;
  for (const { name } of parameters) delete fields[name]; // the page has a box for it already
  for (const field of Object.values(fields)) (field.items ?? field).example = "";
  if (fields.files) requestBody.content = { [FORM]: form, ...requestBody.content };
}

// "image/png" gives "png", and "application/x-npy" gives "npy".
function extensionOf(mediaType) {
  const extension = mediaType.match(/(\w+)(;|$)/)?.[1];
  return { stream: "bin", plain: "txt", jpeg: "jpg" }[extension] ?? extension;
}

// Swagger UI reads a type that it does not know as text, and then saves that text.
const withDownloads = (Body, { React }) =>
  function Answer(props) {
    const { content, contentType = "" } = props;
    const isFile = content instanceof Blob ? content.size > 0 : content?.length > LONGEST_TEXT;
    const [link, setLink] = React.useState(null);
    React.useEffect(() => {
      if (!isFile) return undefined;
      const file = new Blob([content], { type: contentType });
      const href = URL.createObjectURL(file);
      setLink({ href, bytes: file.size, name: `answer.${extensionOf(contentType)}` });
      return () => URL.revokeObjectURL(href);
    }, [content]);
    const tag = React.createElement;
    if (!isFile) return content instanceof Blob ? null : tag(Body, props);
    if (!link) return null;
    const { href, bytes, name } = link;
    return tag(
      "div",
      null,
      tag("h5", null, "Response body"),
      tag("p", null, tag("a", { href, download: name }, `Download ${name}`), ` (${size(bytes)})`),
      /\.(png|jpg)$/.test(name) && tag("img", { src: href, alt: "The answer" }),
    );
  };

const plugin = () => ({
  components: { ParameterIncludeEmpty: () => null }, // "Send empty value", which starts ticked
  wrapComponents: { responseBody: withDownloads },
});

try {
  const description = await requestJson("openapi.json");
  Object.values(description.paths).flatMap(Object.values).forEach(prepareForm);
  const url = new URL(".", location).href.slice(0, -1); // a proxy may hide its prefix from the service
  const reference = SwaggerUIBundle({
    domNode: byId("reference"),
    spec: { ...description, servers: [{ url }] },
    deepLinking: true,
    validatorUrl: null,
    plugins: [plugin],
    onComplete: () => currentKey() && reference.preauthorizeApiKey("key", currentKey()),
  });
} catch (error) {
  byId("reference").append(element("p", { className: "error", role: "alert" }, error.message));
}
