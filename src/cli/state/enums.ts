// From the numbers in the maps back to names.

type Numbers<Key extends string> = Readonly<Record<Key, number>>;

export function keyOf<Key extends string>(numbers: Numbers<Key>, number: number): Key | undefined {
  return (Object.keys(numbers) as Key[]).find((key) => numbers[key] === number);
}

/** In lower case, as in metrics. A number that a newer veer wrote stays a number. */
export function nameOf<Key extends string>(numbers: Numbers<Key>, number: number): Lowercase<Key> {
  return (keyOf(numbers, number)?.toLowerCase() ?? String(number)) as Lowercase<Key>;
}
