export const count = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, one, many = `${one}s`) =>
  `${count(number)} ${Math.round(number) === 1 ? one : many}`;

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
