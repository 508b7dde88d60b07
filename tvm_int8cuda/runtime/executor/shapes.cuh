// Checks the shapes of a call's inputs, and finds its symbols and the shapes of its outputs.
// The messages are those of Signature.sizes in runtime/signature.py, which serves the CPU.
#pragma once
#include <string>

#include "commands.cuh"

namespace int8cuda {

// As Python prints a tuple.
inline std::string shape_text(const int64_t* shape, int rank) {
  std::string text;
  for (int axis = 0; axis < rank; ++axis) text += (axis ? ", " : "") + std::to_string(shape[axis]);
  return "(" + text + (rank == 1 ? ",)" : ")");
}

// `shapes` holds each input's rank and then its sizes. `found` gets the symbols, and then the sizes
// of all the outputs.
inline Status find_sizes(const Model& model, const int64_t* shapes, int64_t* found) {
  using std::to_string;
  std::fill_n(found, model.symbols, 0);
  const int* symbol_of = model.input_symbols;
  for (const Int8CudaInfo* input = model.infos; input < model.infos + model.inputs; ++input) {
    const int rank = *shapes++;
    const auto refusal = [&](const std::string& why) {
      return composed("input '" + std::string(input->name) + "' has the shape " +
                      shape_text(shapes, rank) + ", " + why);
    };
    const auto limits = [&] { return shape_text(input->limits, input->rank); };
    if (rank != input->rank)
      return refusal("of rank " + to_string(rank) + ". Pass rank " + to_string(input->rank) + ".");
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t size = shapes[axis], symbol = *symbol_of++;
      if (symbol < 0 && size != input->shape[axis])
        return refusal("but the model was compiled for " + limits() +
                       ". Compile with these --shapes, or with --max-shapes to take many.");
      if (symbol < 0) continue;
      const auto [least, multiple] = model.symbol_rules[symbol];
      if (size < 1 || size > input->limits[axis])
        return refusal("but the model takes sizes from 1 to " + limits() +
                       ". Compile with larger --max-shapes, or split the batch.");
      if (size < least || size % multiple)
        return refusal("but where it has " + to_string(size) + " the model's layers need " +
                       (multiple > 1 ? "a multiple of " + to_string(multiple) + ", of " : "") +
                       "at least " + to_string(least) + ". Pad or resize the input.");
      if (found[symbol] && found[symbol] != size)
        return refusal("but an earlier input has " + to_string(found[symbol]) + " where it has " +
                       to_string(size) + ". Give them the same size.");
      found[symbol] = size;
    }
    shapes += rank;
  }
  model.output_sizes({found}, found + model.symbols);
  return nullptr;
}

}  // namespace int8cuda
