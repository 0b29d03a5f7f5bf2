package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/anishathalye/porcupine"
)

const never = math.MaxInt64

// An event is one line of a history: a call and its outcome. Times are nanoseconds on one clock.
// The op "restart" instead says that the server was killed at Call and was serving again by Return.
type event struct {
	Client  int    `json:"client"`
	Call    int64  `json:"call"`
	Return  int64  `json:"return"`
	Op      string `json:"op"` // get, put, delete, add, expire, flush or restart
	Key     string `json:"key"`
	If      string `json:"if"`    // always, absent, present or version
	Value   int64  `json:"value"` // put: the number that stands for the value; add: the delta
	Version uint64 `json:"version"`
	TTL     int64  `json:"ttl_ms"`

	// How long the client took to connect. It knows the server's clock no better than that, so its
	// one-sided reads may understate the time left by as much.
	Connect int64 `json:"connect_ns"`

	// ok, miss, unmet, unknown, refused (surely not applied) or corrupt (bytes never written)
	Status     string `json:"status"`
	Got        int64  `json:"got"`
	GotVersion uint64 `json:"got_version"`
	GotTTL     int64  `json:"got_ttl_ms"`
}

func readHistory(input io.Reader) ([]event, error) {
	decoder := json.NewDecoder(input)
	decoder.DisallowUnknownFields()
	var events []event
	for {
		var next event
		if err := decoder.Decode(&next); errors.Is(err, io.EOF) {
			return events, nil
		} else if err != nil {
			return nil, fmt.Errorf("event %d: %w", len(events)+1, err)
		}
		events = append(events, next)
	}
}

// settled is when a write with an unknown outcome can no longer take effect: once its server has
// died and the next has recovered.
func settled(write event, restarts []event) int64 {
	at := int64(never)
	for _, restart := range restarts {
		if restart.Call >= write.Call && restart.Return < at {
			at = restart.Return
		}
	}
	return at
}

// byKey splits a history, since it is linearizable if each key's part is. A flush is in every part.
// It also finds the faults that need no search.
func byKey(events []event) (map[string][]porcupine.Operation, error) {
	var restarts []event
	for _, e := range events {
		if e.Op == "restart" {
			restarts = append(restarts, e)
		}
	}
	parts := map[string][]porcupine.Operation{}
	var flushes []porcupine.Operation
	issued := map[uint64]event{}
	for _, e := range events {
		switch {
		case e.Op == "restart" || e.Status == "refused":
			continue
		case e.Status == "unknown":
			e.Return = settled(e, restarts)
		case e.Status != "ok" && e.Status != "miss" && e.Status != "unmet":
			return nil, fmt.Errorf("an outcome that is never right: %+v", e)
		case e.Status == "ok" && (e.Op == "put" || e.Op == "add" || e.Op == "expire"):
			if other, twice := issued[e.GotVersion]; twice || e.GotVersion == 0 {
				return nil, fmt.Errorf("a version is 0 or was issued twice: %+v and %+v", e, other)
			}
			issued[e.GotVersion] = e
		}
		operation := porcupine.Operation{ClientId: e.Client, Input: e, Call: e.Call, Return: e.Return}
		if e.Op == "flush" {
			flushes = append(flushes, operation)
		} else {
			parts[e.Key] = append(parts[e.Key], operation)
		}
	}
	for key := range parts {
		parts[key] = append(parts[key], flushes...)
	}
	return parts, nil
}
