// What MinGW-w64's own library gets wrong. The linker takes this definition first.
#include <stdint.h>
#include <string.h>

// Its fmaf rounds more than once, so that the portable kernels would give other bytes. The product
// is exact in double, and a sum that is rounded to odd there rounds rightly to float afterwards.
float fmaf(float a, float b, float c) {
  double product = (double)a * b, sum = product + c;
  double part = sum - product, lost = (product - (sum - part)) + (c - part);  // Knuth's two-sum
  uint64_t bits;
  memcpy(&bits, &sum, sizeof bits);
  if ((lost < 0 || lost > 0) && !(bits & 1)) bits += (lost > 0) == (sum > 0) ? 1 : -1;
  memcpy(&sum, &bits, sizeof sum);
  return (float)sum;
}
