package hook

import (
	"bytes"
	"encoding/json"
	"maps"
)

// rewrite returns a JSON text with the changes that edit makes to its value. Fields that T doesn't know survive, in lists too.
func rewrite[T any](text []byte, edit func(*T) error) ([]byte, error) {
	value := new(T)
	if err := json.Unmarshal(text, value); err != nil {
		return nil, err
	}
	before, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	if err := edit(value); err != nil {
		return nil, err
	}
	after, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return merge(text, before, after)
}

// merge makes to original the change from before to after. before is original less its unknown fields.
func merge(original, before, after json.RawMessage) (json.RawMessage, error) {
	if bytes.Equal(before, after) {
		return original, nil
	}
	if o, b, a, ok := decodeAll[map[string]json.RawMessage](original, before, after); ok && o != nil && a != nil {
		return mergeObjects(o, b, a)
	}
	if o, b, a, ok := decodeAll[[]json.RawMessage](original, before, after); ok && len(o) == len(b) {
		return mergeLists(o, b, a)
	}
	return after, nil
}

func decodeAll[T any](original, before, after json.RawMessage) (o, b, a T, ok bool) {
	ok = json.Unmarshal(original, &o) == nil && json.Unmarshal(before, &b) == nil && json.Unmarshal(after, &a) == nil
	return o, b, a, ok
}

func mergeObjects(original, before, after map[string]json.RawMessage) (_ json.RawMessage, err error) {
	maps.DeleteFunc(original, func(key string, _ json.RawMessage) bool { return before[key] != nil && after[key] == nil })
	for key, value := range after {
		if bytes.Equal(before[key], value) {
			continue
		}
		original[key], err = merge(original[key], before[key], value)
		if err != nil {
			return nil, err
		}
	}
	return json.Marshal(original)
}

// mergeLists finds each item that was kept, wherever it has moved. Edits add and remove items, and change none.
func mergeLists(original, before, after []json.RawMessage) (json.RawMessage, error) {
	kept := map[string][]json.RawMessage{}
	for i, item := range before {
		kept[string(item)] = append(kept[string(item)], original[i])
	}
	for i, item := range after {
		if same := kept[string(item)]; len(same) > 0 {
			after[i], kept[string(item)] = same[0], same[1:]
		}
	}
	return json.Marshal(after)
}
